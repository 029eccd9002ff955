"""This module defines the two public distances, and the ops that the caches run on streams."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tokensieve import _ops, _validate
from tokensieve._ops import Backend
from tokensieve.reference import step_cache as reference
from tokensieve.reference._dtypes import wide
from tokensieve.reference.fast import step_cache as fast

if TYPE_CHECKING:
    import tokensieve.kernels.step_cache as kernels
else:
    kernels = _ops.LazyModule("tokensieve.kernels.step_cache")

Streams = Tensor | Sequence[Tensor | None]


@_ops.public()
def relative_l1(current: Streams, previous: Streams, *, backend: Backend = "auto") -> Tensor:
    """Return TeaCache's distance, Σ|current − previous| / Σ|previous|, over all streams together.

    Args:
        current: A tensor, or a tuple with one tensor for each stream.
        previous: Tensors of the same shapes. If they are all zeros, the result is infinite or NaN.

    Returns:
        A 0-d float32 tensor on the inputs' device. It is float64 if an input is.

    Example:
        >>> video, audio = torch.ones(3, 4), torch.ones(2, 2)
        >>> relative_l1((video, audio + 1), (video, audio))
        tensor(0.2500)
    """
    before, now = pairs("previous", previous, "current", current, backend)
    distance: Tensor = _relative_l1(now, before, backend)
    return distance


@_ops.public()
def magnitude_ratio(current: Streams, previous: Streams, *, backend: Backend = "auto") -> Tensor:
    """Return MagCache's ratio, the mean of ‖current‖ / ‖previous‖ over all tokens of all streams.

    A token that is zero on both sides, such as padding, has a ratio of 1.

    Args:
        current: A tensor `[..., D]`, or a tuple with one tensor for each stream.
        previous: Tensors of the same shapes.

    Returns:
        A 0-d float32 tensor on the inputs' device. It is float64 if an input is.

    Example:
        >>> video, audio = torch.ones(3, 4), torch.ones(1, 2)
        >>> magnitude_ratio((video, audio * 5), (video, audio))
        tensor(2.)
    """
    before, now = pairs("previous", previous, "current", current, backend)
    ratio: Tensor = _magnitude_ratio(now, before, backend)
    return ratio


def tensors(name: str, streams: Streams | None, backend: str) -> list[Tensor]:
    """Return the streams that are not None, checked and detached."""
    entries = _entries(streams)
    if not isinstance(entries, tuple | list):
        raise TypeError(f"{name} must be a tensor or a tuple of them, got {type(streams).__name__}")
    labelled = {f"{name}[{i}]": stream for i, stream in enumerate(entries) if stream is not None}
    if not labelled:
        raise ValueError(f"{name} must hold at least one tensor, got {streams!r}")
    for label, stream in labelled.items():
        _validate.floats(label, stream, "[..., D]", backend)
        _validate.on_device(label, stream, next(iter(labelled.values())).device)
        if stream.shape[-1] == 0:
            raise ValueError(f"{label} must have at least 1 channel, got {list(stream.shape)}")
    return [_ops.detached(stream) for stream in labelled.values()]


def require_alike(name: str, streams: list[Tensor], model_name: str, model: list[Tensor]) -> None:
    shapes, expected = ([list(x.shape) for x in each] for each in (streams, model))
    if shapes != expected:
        raise ValueError(f"{name} must have the shapes of {model_name}, {expected}, got {shapes}")
    _validate.on_device(name, streams[0], model[0].device)


def pairs(
    name: str, streams: Streams, model_name: str, model: Streams, backend: str
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the `tensors` of both, which must match stream by stream."""
    if _are_plainly_alike(_entries(streams), _entries(model)):
        _validate.backend_name(backend)
        return list(_entries(streams)), list(_entries(model))
    expected, found = tensors(model_name, model, backend), tensors(name, streams, backend)
    require_alike(name, found, model_name, expected)
    if places(streams) != places(model):
        raise ValueError(
            f"{name} must have its tensors at the places of {model_name}, {places(model)}, "
            f"got {places(streams)}"
        )
    return found, expected


def _are_plainly_alike(streams: Any, model: Any) -> bool:
    """Pass the usual pair quickly. On small streams the full checks would take most of the time."""
    if type(streams) not in (tuple, list) or type(model) is not type(streams):
        return False
    for x, y in zip(streams, model, strict=False):
        is_plain = type(x) is type(y) is Tensor and not (x.is_nested or y.is_nested)
        if not is_plain or x.requires_grad or y.requires_grad or x.dtype not in _validate.FLOATS:
            return False
        if (x.shape, x.dtype, x.layout, y.layout) != (
            y.shape,
            y.dtype,
            torch.strided,
            torch.strided,
        ):
            return False
        if not (x.ndim and x.shape[-1] and x.device == y.device == model[0].device):
            return False
    return len(streams) == len(model) > 0


def places(streams: Streams | None) -> list[int]:
    return [i for i, stream in enumerate(_entries(streams)) if stream is not None]


def present(streams: Streams) -> list[Tensor]:
    return [stream for stream in _entries(streams) if stream is not None]


def need_grad(streams: Streams) -> bool:
    return any(x.requires_grad for x in present(streams))


def placed(streams: list[Tensor], model: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Return `streams`, with None wherever `model` has it."""
    remaining = iter(streams)
    return tuple(None if x is None else next(remaining) for x in model)


def unknown_sums(streams: list[Tensor]) -> Tensor:
    """Return NaN sums for a step with nothing to compare, so that every rank computes it."""
    return streams[0].new_full((3,), math.nan, dtype=wide(*streams))


def _entries(streams: Streams | None) -> Any:
    return [streams] if isinstance(streams, Tensor) else streams


def _empty_distance(current: list[Tensor], previous: list[Tensor], backend: str) -> Tensor:
    return current[0].new_empty((), dtype=wide(*current, *previous))


def _empty_sums(
    current: list[Tensor], previous: list[Tensor], copy: bool, backend: str
) -> tuple[Tensor, list[Tensor]]:
    sums = current[0].new_empty(3, dtype=wide(*current, *previous))
    return sums, _like_first(current) if copy else []


def _like_first(streams: list[Tensor], *rest: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in streams]


_PAIRS = "Tensor[] current, Tensor[] previous"

_relative_l1 = _ops.define(
    f"step_cache_relative_l1({_PAIRS}, str backend) -> Tensor",
    fake=_empty_distance,
    reference=reference.relative_l1,
    triton=kernels.relative_l1,
    fast=fast.relative_l1,
)
_magnitude_ratio = _ops.define(
    f"step_cache_magnitude_ratio({_PAIRS}, str backend) -> Tensor",
    fake=_empty_distance,
    reference=reference.magnitude_ratio,
    triton=kernels.magnitude_ratio,
)
l1_sums = _ops.define(
    f"step_cache_l1_sums({_PAIRS}, bool copy, str backend) -> (Tensor, Tensor[])",
    fake=_empty_sums,
    reference=reference.l1_sums,
    triton=kernels.l1_sums,
    fast=fast.l1_sums,
)
residual_sums = _ops.define(
    "step_cache_residual_sums(Tensor[] outputs, Tensor[] inputs, Tensor[] previous, str backend)"
    " -> (Tensor, Tensor[])",
    fake=lambda outputs, _, previous, backend: _empty_sums(outputs, previous, True, backend),
    reference=reference.residual_sums,
    triton=kernels.residual_sums,
    fast=fast.residual_sums,
)
snapshot = _ops.define(
    "step_cache_snapshot(Tensor[] streams, str backend) -> Tensor[]",
    fake=_like_first,
    reference=reference.snapshot,
    triton=kernels.snapshot,
)
store_residuals = _ops.define(
    "step_cache_store_residuals(Tensor[] outputs, Tensor[] inputs, str backend) -> Tensor[]",
    fake=_like_first,
    reference=reference.store_residuals,
    triton=kernels.store_residuals,
)
apply_residuals = _ops.define(
    "step_cache_apply_residuals(Tensor[] residuals, Tensor[] inputs, str backend) -> Tensor[]",
    fake=_like_first,
    reference=reference.apply_residuals,
    triton=kernels.apply_residuals,
)
apply_forecast = _ops.define(
    "step_cache_apply_forecast(Tensor[] residuals, Tensor[] earlier, Tensor[] inputs, int ahead,"
    " int gap, str backend) -> Tensor[]",
    fake=_like_first,
    reference=reference.apply_forecast,
    triton=kernels.apply_forecast,
    fast=fast.apply_forecast,
)
