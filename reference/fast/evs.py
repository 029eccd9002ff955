"""EVS for a CPU, where a fresh temporary costs more than the arithmetic.

It takes a cache-full of places at a time through all the frames, in place on its own copy.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tokensieve.reference._dtypes import wide
from tokensieve.reference._video import Selection
from tokensieve.reference.evs import pick, with_special_cases

PART_ELEMENTS = 2**19


def select(tokens: Tensor, keep: int) -> Selection:
    frames, per_frame, width = tokens.shape
    places = max(1, PART_ELEMENTS // (frames * width)) if tokens.is_cpu else per_frame
    distances, norms = zip(*map(_distances, tokens.split(places, dim=1)), strict=True)
    return pick(with_special_cases(torch.cat(distances, 1).square() / 2, torch.cat(norms, 1)), keep)


def _distances(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Between unit tokens, and the norms. A CPU sums all contiguous rows in one order."""
    x = tokens.to(wide(tokens), copy=True, memory_format=torch.contiguous_format)
    norm = vector_norm(x, dim=-1)
    x *= norm.reciprocal()[..., None]
    return vector_norm(x.diff(dim=0), dim=-1), norm
