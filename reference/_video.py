"""What the methods that prune a video share. A video is T frames of P tokens with D channels."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

MIN_NORM = 1e-12


class Selection(NamedTuple):
    """The K tokens kept from T frames of P tokens."""

    mask: Tensor
    """`[T, P]` bool, true where a token is kept."""
    indices: Tensor
    """`[K]` int64, ascending positions in the flattened `[T·P]` video."""
    frame_counts: Tensor
    """`[T]` int64, the tokens kept in each frame."""


def selection_of(picks: Tensor, frames: int, per_frame: int) -> Selection:
    """From distinct positions in the flattened video, in any order."""
    mask = picks.new_zeros(frames * per_frame, dtype=torch.bool).index_fill(0, picks, True)
    mask = mask.view(frames, per_frame)
    return Selection(mask, picks.sort().values, mask.sum(1))


def count_left(total: int, q: float, least: int) -> int:
    """K, truncated in Python floats, as vLLM does when it sizes its placeholders."""
    kept: int = torch.sym_int(total * (1.0 - q))
    if isinstance(kept, torch.SymInt):  # torch 2.11 cannot trace `sym_min` of plain integers.
        return cast(int, torch.sym_max(least, torch.sym_min(total, kept)))
    return max(least, min(total, kept))
