"""Kernel arguments that are one number for a batch, or a vector with one for each row.

Triton compiles a field that is None away. So with a number, a kernel has one float parameter and no
code for a vector. A vector's entries are clamped as in `tokensieve.reference._settings`.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tokensieve.kernels._primitives import Constant

MAX_FLOAT = Constant(1e30)


class Setting(NamedTuple):
    """Either `number` is None, or the other two are."""

    number: float | None
    vector: Tensor | None
    stride: int | None


def setting(value: float | Tensor) -> Setting:
    if isinstance(value, Tensor):
        return Setting(None, value, value.stride(0))
    return Setting(value, None, None)


def inverted(temperature: float | Tensor, scale: float) -> Setting:
    """Prepare a temperature for `inverse_of`, which gives `scale` / τ, or `scale` where τ is 0.

    A number is divided here, and in float32, so that it gives the bits that a vector's entry does.
    """
    if isinstance(temperature, Tensor):
        return setting(temperature)
    return setting(float(np.float32(scale) / np.float32(temperature or 1)))


@triton.jit
def value_of(source: Setting, row: tl.tensor) -> tl.tensor:
    """Return a row's value, which is not clamped."""
    if source.vector is None:
        value = source.number
    else:
        value = tl.load(source.vector + row.to(tl.int64) * source.stride).to(tl.float32)
    return value


@triton.jit
def factor_of(source: Setting, row: tl.tensor) -> tl.tensor:
    """Return a row's value within ±`MAX_FLOAT`. NaN becomes 0."""
    value = value_of(source, row)
    if source.vector is not None:
        size = tl.minimum(tl.abs(value), MAX_FLOAT)
        value = tl.where(value > 0, size, tl.where(value < 0, -size, 0.0))
    return value


@triton.jit
def temperature_of(source: Setting, row: tl.tensor) -> tl.tensor:
    """Return a row's value within [1 / `MAX_FLOAT`, `MAX_FLOAT`], or 0 if it is not positive."""
    value = value_of(source, row)
    if source.vector is not None:
        value = tl.where(value > 0, tl.minimum(tl.maximum(value, 1 / MAX_FLOAT), MAX_FLOAT), 0.0)
    return value


@triton.jit
def inverse_of(source: Setting, row: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Return a row's inverse temperature. `source` is `inverted(temperature, SCALE)`."""
    value = temperature_of(source, row)
    if source.vector is not None:
        value = tl.div_rn(tl.full((), SCALE, tl.float32), tl.where(value > 0, value, 1.0))
    return value
