"""The argument checks that the ops on raw pixels share."""

import torch
from torch import Tensor

from tokensieve import _validate

MAX_THRESHOLD = 1e15  # A patch's sum of squares at this threshold still fits in float32.
MAX_PATCHES = 2**30  # The kernels number patches in 32 bits. Element offsets have 64.


def check_tensor(name: str, value: Tensor, layout: str, backend: str) -> None:
    """Require a uint8 or float tensor that `backend` can take, with the dimensions of `layout`."""
    _validate.backend_name(backend)
    if _validate.tensor(name, value, layout).is_floating_point():
        _validate.floats(name, value, layout, backend)
    elif value.dtype != torch.uint8:
        raise TypeError(f"{name} must be uint8, float32, float16 or bfloat16, got {value.dtype}")


def check_sizes(name: str, unit: str, count: int, width: int) -> None:
    """Require that `count` patches or tokens of `width` values are within the kernels' limits."""
    if not 1 <= width <= _validate.MAX_CHANNELS:
        raise ValueError(
            f"{name} must have 1 to {_validate.MAX_CHANNELS:,} values in each {unit}, got {width:,}"
        )
    if count > MAX_PATCHES:
        raise ValueError(f"{name} may hold {MAX_PATCHES:,} {name}, got {count:,}")


def checked_threshold(value: object, name: str = "threshold") -> float:
    """Return a threshold as a Python float. A negative, infinite or NaN one is refused."""
    return _validate.number(name, value, 0, MAX_THRESHOLD)


def checked_tolerance(value: object, name: str = "tolerance") -> float:
    """Return patch reuse's tolerance as a Python float. Unlike a threshold, it may be infinite."""
    tolerance = _validate.real(name, value)
    if not (0 <= tolerance <= MAX_THRESHOLD or tolerance == torch.inf):
        raise ValueError(f"{name} must be from 0 to {MAX_THRESHOLD:g}, or inf, got {tolerance:g}")
    return tolerance
