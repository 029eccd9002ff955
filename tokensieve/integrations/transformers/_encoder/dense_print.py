"""Find the frames and tiles that are full of print, which merging would make unreadable.

A patch of print has a strong contrast, and most of its pixels lie at one end of that contrast,
which is the paper. Its neighbour has print on the same paper. The edges in a photo seldom do.
"""

import torch
from torch import Tensor

LEAST_CONTRAST = 0.3  # In normalised pixel values.
PAPER_FROM_THE_END, PAPER_FROM_ITS_NEIGHBOUR = 0.25, 0.1  # As shares of a patch's contrast.
LIMITS = ((0.35, 0.0), (0.1, 0.5))
"""From each share of printed patches on, the most that may be merged away."""
_COLOURS = 3


def printed_share(patches: Tensor) -> Tensor:
    """Return `[T]` from `[T, P, D]` pixels, in which each patch has one colour after another."""
    grey = patches.unflatten(2, (_COLOURS, -1)).mean(2, dtype=torch.float32).sort().values
    darkest, paper, lightest = grey[..., 0], grey[..., grey.shape[2] // 2], grey[..., -1]
    contrast = lightest - darkest
    from_the_end = torch.minimum(paper - darkest, lightest - paper)
    is_marked = (contrast > LEAST_CONTRAST) & (from_the_end < PAPER_FROM_THE_END * contrast)
    is_same_paper = (paper - paper.roll(1, 1)).abs() < PAPER_FROM_ITS_NEIGHBOUR * contrast
    is_printed: Tensor = is_marked & is_marked.roll(1, 1) & is_same_paper
    return is_printed.float().mean(1)


def limited(merge: float, printed: float) -> float:
    """Return the share to merge away of a view that has this share of printed patches."""
    return min([merge, *(most for least, most in LIMITS if printed >= least)])
