"""How every kernel of a step reads its inputs.

A position is *open* if the step may change it, and only an open position's logits are read. The
functions here find a program's position and row on the first two axes of its grid.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._logits import LOG2_E, Cell, guide, load_pair
from tokensieve.kernels._primitives import INFINITY
from tokensieve.kernels._settings import Setting, factor_of, inverse_of, setting, value_of


class Source(NamedTuple):
    """A step's inputs. `_b`, `_l` and `_v` are strides.

    Its two `Setting`s are flattened, because Triton 3.6 loses an int of 1 in a nested tuple.
    """

    tokens: Tensor
    tokens_b: int
    tokens_l: int
    editable: Tensor | None
    editable_b: int
    editable_l: int
    c: Tensor
    c_b: int
    c_l: int
    c_v: int
    u: Tensor | None
    u_b: int
    u_l: int
    u_v: int
    scale: float | None
    scales: Tensor | None
    scales_b: int | None
    mask_id: int
    edits: int | None
    """1 if revealed positions may change. With no `editable`, all of them may."""
    edit_thresholds: Tensor | None
    """In place of `edits`, each row's threshold. A row makes no edits if that is +inf or NaN."""
    edit_thresholds_b: int | None


def source_of(
    tokens: Tensor,
    edit_threshold: float | Tensor | None,
    editable: Tensor | None,
    c: Tensor,
    u: Tensor | None,
    guidance: float | Tensor,
    mask_id: int,
) -> Source:
    def strided(tensor: Tensor | None, dimensions: int) -> tuple[Tensor | int | None, ...]:
        return tensor, *((0,) * dimensions if tensor is None else tensor.stride())

    tensors = *strided(tokens, 2), *strided(editable, 2), *strided(c, 3), *strided(u, 3)
    edits = (
        edit_threshold if isinstance(edit_threshold, Tensor) else int(edit_threshold is not None)
    )
    return Source._make((*tensors, *setting(guidance), mask_id, *setting(edits)))


@triton.jit
def own_index() -> tl.tensor:
    """This program's position in a contiguous `[B, L]`."""
    return tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _own(first_ptr: tl.tensor, row_stride: tl.tensor, stride: tl.tensor) -> tl.tensor:
    position, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    return first_ptr + row * row_stride + position * stride


@triton.jit
def own_token(source: Source) -> tl.tensor:
    return tl.load(_own(source.tokens, source.tokens_b, source.tokens_l))


@triton.jit
def own_sharpness(temperatures: Setting) -> tl.tensor:
    """Return log₂(e) / τ for this program's row, where a temperature of 0 counts as 1."""
    return inverse_of(temperatures, tl.program_id(1), LOG2_E)


@triton.jit
def is_closed(source: Source) -> tl.tensor:
    """Whether this step cannot change the program's position, whose logits are then not read."""
    closed = own_token(source) != source.mask_id
    if source.edit_thresholds is None:
        closed &= tl.cast(source.edits, tl.int32) == 0
    else:
        thresholds = Setting(None, source.edit_thresholds, source.edit_thresholds_b)
        closed &= ~(value_of(thresholds, tl.program_id(1)) < INFINITY)
    if source.editable is not None:
        closed |= tl.load(_own(source.editable, source.editable_b, source.editable_l)) == 0
    return closed


@triton.jit
def load_block(
    source: Source,
    floors_ptr: tl.tensor | None,
    start: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Guided logits from class `start`. They are −inf if ruled out, or below the floor."""
    guidance = factor_of(Setting(source.scale, source.scales, source.scales_b), tl.program_id(1))
    cell = Cell(
        _own(source.c, source.c_b, source.c_l),
        source.c_v,
        None if source.u is None else _own(source.u, source.u_b, source.u_l),
        source.u_v,
        guidance,
        None if source.scales is None else guidance != 0,
    )
    classes = start + tl.arange(0, BLOCK)
    x, u = load_pair(cell, classes, None if V % BLOCK == 0 else classes < V)
    if source.u is not None:
        x = tl.where(tl.maximum(x, u) == INFINITY, INFINITY, guide(cell, x, u))
    if (start <= source.mask_id) & (start + BLOCK > source.mask_id):
        x = tl.where(classes == source.mask_id, -INFINITY, x)
    if floors_ptr is not None:
        x = tl.where(x >= tl.load(floors_ptr + own_index()), x, -INFINITY)
    return x
