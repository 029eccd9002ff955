"""Load a cell's logits, apply classifier-free guidance, and sum the terms of their softmax.

With conditional logits c, unconditional logits u and a scale g, the guided logits are
c + g·(c − u).
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tokensieve.kernels._keys import PADDING_KEY
from tokensieve.kernels._primitives import INFINITY, Constant

LOWEST_FLOAT32 = Constant(-(2 - 2**-23) * 2.0**127)
LOWEST_FLOAT16 = Constant(-(2 - 2**-10) * 2.0**15)
LOG2_E = Constant(math.log2(math.e))  # `tl.exp2` is one instruction, and `tl.exp` is five.
COARSE, FINE = Constant(32.0), Constant(1.5 * 2.0**-13)
"""Adding these to a small float32 rounds it to a multiple of 2⁻¹⁸ and of 2⁻³⁶, respectively."""


class Cell(NamedTuple):
    """The location of one cell's logits. If there is no guidance, `u_ptr` is None."""

    c_ptr: tl.tensor
    c_stride: tl.tensor
    u_ptr: tl.tensor | None
    u_stride: tl.tensor
    guidance: tl.tensor
    is_guided: tl.tensor | None
    """It is None unless each row has its own guidance. Where it is false, u is not read."""


@triton.jit
def _load(
    row_ptr: tl.tensor,
    stride: tl.tensor,
    classes: tl.tensor,
    inside: tl.tensor | None,
    wanted: tl.tensor | None = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Return float32 logits, and a mask of those above float16's minimum. NaN is not.

    If `wanted` is false, nothing is read and the logits are 1, which a guidance of 0 cancels.
    """
    at = row_ptr + classes.to(tl.int64) * stride
    if wanted is None:
        logits = tl.load(at) if inside is None else tl.load(at, inside, 0.0)
    else:
        # The interpreter would broadcast a comparison as a float, and ignore a scalar default of 0.
        wanted = tl.where(wanted, True, False)
        logits = tl.load(at, wanted if inside is None else inside & wanted, 1.0)
    logits = logits.to(tl.float32)
    allowed = logits > LOWEST_FLOAT16
    return logits, allowed if inside is None else allowed & inside


@triton.jit
def load_pair(
    cell: Cell, classes: tl.tensor, inside: tl.tensor | None = None
) -> tuple[tl.tensor, tl.tensor]:
    """Load c and u for a block or for one class. Both are −inf where either rules a class out."""
    c, allowed = _load(cell.c_ptr, cell.c_stride, classes, inside)
    if cell.u_ptr is None:
        u = tl.zeros_like(c)
    else:
        u, also_allowed = _load(cell.u_ptr, cell.u_stride, classes, inside, cell.is_guided)
        allowed &= also_allowed
        u = tl.where(allowed, u, -INFINITY)
    return tl.where(allowed, c, -INFINITY), u


@triton.jit
def guide(cell: Cell, c: tl.tensor, u: tl.tensor) -> tl.tensor:
    """Return the guided logit, with −inf in place of NaN.

    The fused multiply-add is explicit, so that it rounds the same way wherever it is inlined.
    """
    x = c if cell.u_ptr is None else tl.fma(c - u, cell.guidance, c)
    return tl.where(x > -INFINITY, x, -INFINITY)


@triton.jit
def first_at(values: tl.tensor, top: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """Return the lowest class whose value is `top`."""
    return tl.min(tl.where(values == top, classes, PADDING_KEY), 0)


@triton.jit
def exact_sum(terms: tl.tensor) -> tl.tensor:
    """Sum up to 2¹³ terms in [0, 1] in fixed point, so that their order cannot change the result.

    Each term is split into a coarse part and a remainder, and each of those is read as an integer
    from the low bits of a float32. That takes three additions. A conversion to int64 would be
    slower, because it competes with `exp` for the same hardware unit.
    """
    tl.static_assert(terms.shape[0] <= 2**13)
    coarse = terms + COARSE
    fine = terms + (-coarse + (COARSE + FINE))
    high, low = _ulps_above(coarse, COARSE), _ulps_above(fine, FINE).to(tl.int32)
    return high.to(tl.float32) * 2.0**-18 + low.to(tl.float32) * 2.0**-36


@triton.jit
def _ulps_above(values: tl.tensor, ORIGIN: tl.constexpr) -> tl.tensor:
    """Return the sum of how many ulps each value lies above `ORIGIN`.

    The sum is unsigned, so that it may safely wrap around if a cell holds a NaN.
    """
    origin = tl.full((), ORIGIN, tl.float32).to(tl.uint32, bitcast=True)
    return tl.sum(values.to(tl.uint32, bitcast=True) - origin, 0)
