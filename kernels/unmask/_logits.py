"""From a cell's two rows of logits to its guided logits, c + g·(c − u)."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._primitives import INFINITY, Constant
from tokensieve.kernels.unmask._rows import clamp, entry, with_stride

LOWEST_FLOAT32 = Constant(-(2 - 2**-23) * 2.0**127)
LOWEST_BFLOAT16 = Constant(-(2 - 2**-7) * 2.0**127)
LOWEST_FLOAT16 = Constant(-(2 - 2**-10) * 2.0**15)


class Branch(NamedTuple):
    """`[B, C, frames, V]` logits, and the frame at which each row starts."""

    logits: Tensor | None
    row_stride: int
    codebook_stride: int
    frame_stride: int
    class_stride: int
    offsets: Tensor | None
    offsets_stride: int


class Cell(NamedTuple):
    """Where one cell's logits are. Without guidance, `u_ptr` is None."""

    c_ptr: tl.tensor
    c_stride: tl.tensor
    u_ptr: tl.tensor | None
    u_stride: tl.tensor
    guidance: tl.tensor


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


@triton.jit
def _load(
    row_ptr: tl.tensor, stride: tl.tensor, classes: tl.tensor, inside: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """Logits in float32, and which are above their dtype's minimum. NaN is not."""
    at = row_ptr + classes.to(tl.int64) * stride
    stored = tl.load(at) if inside is None else tl.load(at, inside, 0.0)
    logits = stored.to(tl.float32)
    if stored.dtype == tl.float16:
        allowed = logits > LOWEST_FLOAT16
    elif stored.dtype == tl.bfloat16:
        allowed = logits > LOWEST_BFLOAT16
    else:
        allowed = logits > LOWEST_FLOAT32
    return logits, allowed if inside is None else allowed & inside


@triton.jit
def load_pair(
    cell: Cell, classes: tl.tensor, inside: tl.tensor | None = None
) -> tuple[tl.tensor, tl.tensor]:
    """c and u, of a block or of one class. Both are −inf where either rules the class out."""
    c, allowed = _load(cell.c_ptr, cell.c_stride, classes, inside)
    if cell.u_ptr is None:
        u = tl.zeros_like(c)
    else:
        u, also_allowed = _load(cell.u_ptr, cell.u_stride, classes, inside)
        allowed &= also_allowed
        u = tl.where(allowed, u, -INFINITY)
    return tl.where(allowed, c, -INFINITY), u


@triton.jit
def guide(cell: Cell, c: tl.tensor, u: tl.tensor) -> tl.tensor:
    """The guided logit, or −inf, never NaN. An explicit FMA rounds alike wherever it is inlined."""
    x = c if cell.u_ptr is None else tl.fma(c - u, cell.guidance, c)
    return tl.where(x > -INFINITY, x, -INFINITY)
