"""Where a cell's logits are, in a batch of prompts of different lengths."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._vectors import clamp, entry, with_stride


class Branch(NamedTuple):
    """`[B, C, frames, V]` logits, and the frame at which each row starts."""

    logits: Tensor | None
    row_stride: int
    codebook_stride: int
    frame_stride: int
    class_stride: int
    offsets: Tensor | None
    offsets_stride: int


def branch(logits: Tensor | None, offsets: Tensor | None = None) -> Branch:
    if logits is None:
        return Branch(None, 0, 0, 0, 0, None, 0)
    return Branch._make((logits, *logits.stride(), *with_stride(offsets)))


@triton.jit
def first_class(
    source: Branch, frames: tl.tensor, row: tl.tensor, codebook: tl.tensor, frame: tl.tensor
) -> tl.tensor:
    """A pointer to a cell's logits. Past the end of its row, the last frame repeats."""
    frame += clamp(entry(source.offsets, source.offsets_stride, row, 0), frames - 1)
    at = row * source.row_stride + codebook.to(tl.int64) * source.codebook_stride
    return source.logits + at + tl.minimum(frame, frames - 1).to(tl.int64) * source.frame_stride
