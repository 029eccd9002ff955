"""Argument checks. They read only shapes, dtypes and host values, so they never sync."""

import numbers

import torch
from torch import Tensor

from tokensieve._ops import uses_triton

MAX_CHANNELS = 65_536  # Some kernels hold a whole row in one program.

_BACKENDS = ("auto", "triton", "reference")
_KERNEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INDICES = (torch.int64, torch.int32)


def backend_name(value: object) -> None:
    if value not in _BACKENDS:
        raise ValueError(f"backend must be 'auto', 'triton' or 'reference', got {value!r}")


def floats(name: str, value: object, layout: str, backend: str) -> None:
    """A float tensor that `backend` can take, with the dimensions of `layout`, like "[N, D]"."""
    backend_name(backend)
    found = tensor(name, value, layout)
    if found.dtype in _KERNEL_FLOATS:
        return
    if found.dtype != torch.float64 or uses_triton(found.device, backend):
        raise TypeError(
            f"{name} must be float32, float16 or bfloat16 (or float64 on the reference backend), "
            f"got {found.dtype}"
        )


def indices(name: str, value: object, layout: str, device: torch.device | None = None) -> None:
    """An index tensor with the dimensions of `layout`, on `device` if one is given."""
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
    """`floats` whose last dimension is a width that the kernels take."""
    floats(name, value, layout, backend)
    width = value.shape[-1]
    if not 1 <= width <= MAX_CHANNELS:
        raise ValueError(f"{name} must have 1 to {MAX_CHANNELS:,} channels, got {width:,}")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    """An integer in `[low, high]`, from Python, NumPy or a 0-d CPU tensor."""
    if type(value) is int and low <= value and (high is None or value <= high):
        return value  # The usual case, without the slow checks below.
    if isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu:
        value = value.item()
    if not isinstance(value, int | torch.SymInt | numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {_describe(value)}")
    number: int = torch.sym_int(value)
    if number < low or (high is not None and number > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be {allowed}, got {number:,}")
    return number


def fraction(name: str, value: object, *, whole: int = 1, closed: bool = False) -> float:
    """A number in [0, `whole`), or in [0, `whole`] if `closed`."""
    if type(value) is float and 0 <= value < whole:
        return value
    interval = f"[0, {whole}{']' if closed else ')'}"
    result = real(name, value, f"a number in {interval}")
    if not (0 <= result <= whole if closed else 0 <= result < whole):
        kind = "percentage" if whole == 100 else "fraction"
        raise ValueError(f"{name} must be a {kind} in {interval}, got {value}")
    return result


def number(name: str, value: object, low: float, high: float) -> float:
    """A number in `[low, high]`. NaN is not."""
    result = real(name, value)
    if not low <= result <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return result


def real(name: str, value: object, kind: str = "a number") -> float:
    if type(value) is float:
        return value
    if not isinstance(value, float | numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be {kind}, got {_describe(value)}")
    return float(value)


def statistics(name: str, values: object, *, positive: bool = False) -> list[float]:
    """A mean or a standard deviation for each channel: numbers that float32 holds."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple):
        raise TypeError(f"{name} must be a sequence of numbers, got {_describe(values)}")
    return [number(f"each of {name}", x, 1e-30 if positive else -1e30, 1e30) for x in listed]


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {_describe(value)}")


def tensor(name: str, value: object, layout: str) -> Tensor:
    """A dense tensor of any dtype, with the dimensions of `layout`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor {layout}, got {_describe(value)}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor {layout}, got a sparse or nested one")
    commas = layout.count(",")
    if value.ndim < commas if "..." in layout else value.ndim != commas + 1:
        raise ValueError(f"{name} must have shape {layout}, got {list(value.shape)}")
    return value


def _describe(value: object) -> str:
    return repr(value) if isinstance(value, str | numbers.Number | None) else type(value).__name__
