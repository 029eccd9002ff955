"""Find the frames, tiles or windows that are full of print, which merging makes unreadable.

A patch of print has a strong contrast, and most of its pixels lie at one end of that contrast,
which is the paper. Its neighbour has print on the same paper. The edges in a photo seldom do.
"""

import torch
from torch import Tensor

LEAST_CONTRAST = 0.3  # In normalised pixel values.
PAPER_FROM_THE_END, PAPER_FROM_ITS_NEIGHBOUR = 0.25, 0.1  # As shares of a patch's contrast.
LIMITS = ((0.1, 0.5), (0.35, 0.0))
"""From each share of printed patches on, the most that may be merged away."""
_COLOURS = 3


def printed(patches: Tensor) -> Tensor:
    """Return a `[T, P]` mask from `[T, P, D]` pixels. A patch has one colour after another."""
    grey = patches.unflatten(2, (_COLOURS, -1)).mean(2, dtype=torch.float32).sort().values
    darkest, paper, lightest = grey[..., 0], grey[..., grey.shape[2] // 2], grey[..., -1]
    contrast = lightest - darkest
    from_the_end = torch.minimum(paper - darkest, lightest - paper)
    is_marked = (contrast > LEAST_CONTRAST) & (from_the_end < PAPER_FROM_THE_END * contrast)
    is_same_paper = (paper - paper.roll(1, 1)).abs() < PAPER_FROM_ITS_NEIGHBOUR * contrast
    is_printed: Tensor = is_marked & is_marked.roll(1, 1) & is_same_paper
    return is_printed


def limited(merge: float, is_printed: Tensor, units: Tensor) -> Tensor:
    """Return the share to merge away of each patch's unit, given the number of that unit."""
    share_printed = (units.bincount(is_printed.double()) / units.bincount())[units]
    shares = torch.full_like(share_printed, merge)
    for least, most in LIMITS:
        shares[share_printed >= least] = min(merge, most)
    return shares
