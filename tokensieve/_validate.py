"""Argument checks for the public ops.

They read only shapes, dtypes and values on the host, so they never wait for the GPU. The one
exception is `sequence`, if it is given a tensor on the GPU.

A number or a flag may come from Python, from NumPy or as a 0-d CPU tensor. Its check returns the
plain Python value, which the caller must use from then on.
"""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokensieve import _torch
from tokensieve._ops import uses_triton

MAX_CHANNELS = 65_536  # Some kernels hold a whole row in one program.
MAX_INT32, MAX_INT64 = 2**31 - 1, 2**63 - 1

_BACKENDS = ("auto", "triton", "reference")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INDICES = (torch.int64, torch.int32)


def backend_name(value: object) -> None:
    if value not in _BACKENDS:
        raise ValueError(f"backend must be 'auto', 'triton' or 'reference', got {value!r}")


def floats(name: str, value: object, layout: str, backend: str) -> None:
    """Require a float tensor that `backend` accepts, with the dimensions of `layout`.

    A layout is written as the docs write it, such as "[N, D]".
    """
    backend_name(backend)
    found = tensor(name, value, layout)
    if found.dtype in FLOATS:
        return
    if found.dtype != torch.float64 or uses_triton(found.device, backend):
        raise TypeError(
            f"{name} must be float32, float16 or bfloat16 (or float64 on the reference backend), "
            f"got {found.dtype}"
        )


def indices(name: str, value: object, layout: str, device: torch.device | None = None) -> None:
    """Require an int64 or int32 tensor with the dimensions of `layout`, on `device` if given."""
    found = tensor(name, value, layout)
    if found.dtype not in _INDICES:
        raise TypeError(f"{name} must be int64 or int32, got {found.dtype}")
    if device is not None:
        on_device(name, found, device)


def on_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(
            f"{name} must be on the other tensors' device, {device}, got {value.device}"
        )


def tokens(name: str, value: Tensor, layout: str, backend: str) -> None:
    """Require what `floats` does, and a number of channels that the kernels can handle."""
    floats(name, value, layout, backend)
    width = value.shape[-1]
    if not 1 <= width <= MAX_CHANNELS:
        raise ValueError(f"{name} must have 1 to {MAX_CHANNELS:,} channels, got {width:,}")


def writable(name: str, value: Tensor) -> None:
    """Require that no two elements share memory, as a tensor that is written in place must."""
    if value.numel() and not value.is_contiguous() and _overlaps(value):
        raise ValueError(
            f"{name} is written in place, so its cells must not share memory, "
            f"got shape {list(value.shape)} with strides {value.stride()}"
        )


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    """Require an integer in `[low, high]`. Without `high`, it must fit in an int64."""
    most = MAX_INT64 if high is None else high
    if type(value) is int and low <= value <= most:
        return value  # The usual case, without the slow checks below.
    value = scalar(value)
    if not isinstance(value, int | torch.SymInt | numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {_describe(value)}")
    number: int = torch.sym_int(value)
    if number < low or number > most:
        allowed = f"at least {low}" if high is None and number < low else f"from {low} to {most:,}"
        raise ValueError(f"{name} must be {allowed}, got {number:,}")
    return number


def fraction(name: str, value: object, *, whole: int = 1, closed: bool = False) -> float:
    """Require a number in [0, `whole`), or in [0, `whole`] if `closed` is true."""
    if type(value) is float and 0 <= value < whole:
        return value
    interval = f"[0, {whole}{']' if closed else ')'}"
    result = real(name, value, f"a number in {interval}")
    if not (0 <= result <= whole if closed else 0 <= result < whole):
        kind = "percentage" if whole == 100 else "fraction"
        raise ValueError(f"{name} must be a {kind} in {interval}, got {scalar(value)}")
    return result


def number(name: str, value: object, low: float, high: float) -> float:
    """Require a number in `[low, high]`. NaN is refused."""
    result = real(name, value)
    if not low <= result <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {scalar(value)}")
    return result


def real(name: str, value: object, kind: str = "a number") -> float:
    if type(value) is float:
        return value
    value = scalar(value)
    if not isinstance(value, float | numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be {kind}, got {_describe(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be {kind} that a float holds, got a larger one") from None


def statistics(name: str, values: object, *, positive: bool = False) -> list[float]:
    """Require a mean or a standard deviation for each channel, within the range of float32."""
    low = 1e-30 if positive else -1e30
    return [number(f"each of {name}", x, low, 1e30) for x in sequence(name, values)]


def flag(name: str, value: object) -> bool:
    value = scalar(value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {_describe(value)}")
    return value


def sequence(name: str, values: object, kind: str = "a sequence of numbers") -> list[Any]:
    """Return the entries of a list, tuple, array or tensor, without checking them.

    Reading a tensor that is on a GPU costs a host sync.
    """
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple):
        raise TypeError(f"{name} must be {kind}, got {_describe(values)}")
    return list(listed)


def scalar(value: object) -> object:
    """Return the Python value of a NumPy scalar, a 0-d array or a 0-d CPU tensor.

    Any other value is returned unchanged. A compiled graph cannot depend on the value in a tensor,
    so under `torch.compile` the conversion causes a graph break.
    """
    if not isinstance(value, Tensor | np.ndarray | np.generic) or value.ndim:
        return value
    if isinstance(value, Tensor) and not value.is_cpu:
        return value
    if torch.compiler.is_dynamo_compiling():
        _torch.graph_break("tokensieve needs Python numbers to trace into one graph")
    return value.item()


def tensor(name: str, value: object, layout: str) -> Tensor:
    """Require a dense tensor of any dtype, with the dimensions of `layout`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor {layout}, got {_describe(value)}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor {layout}, got a sparse or nested one")
    commas = layout.count(",")
    if value.ndim < commas if "..." in layout else value.ndim != commas + 1:
        raise ValueError(f"{name} must have shape {layout}, got {list(value.shape)}")
    return value


def _overlaps(value: Tensor) -> bool:
    steps = [(n, stride) for n, stride in zip(value.shape, value.stride(), strict=True) if n > 1]

    def reach(limit: int) -> int:
        return sum((n - 1) * stride for n, stride in steps if stride <= limit)

    # In any slice of a dense tensor, each stride jumps all that the smaller ones reach.
    if all(stride > reach(stride) - (n - 1) * stride for n, stride in steps):
        return False
    if value.numel() > reach(MAX_INT64) + 1 or any(stride == 0 for _, stride in steps):
        return True
    offsets = {0}  # Dimensions can interleave and never meet.
    for n, stride in steps:
        offsets = {offset + i * stride for offset in offsets for i in range(n)}
    return len(offsets) < value.numel()


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)} on {value.device}"
    return repr(value) if isinstance(value, str | numbers.Number | None) else type(value).__name__
