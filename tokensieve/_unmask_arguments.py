"""The argument checks of `tokensieve.unmask`. `tokensieve.text_diffusion` uses many of them too."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from tokensieve import _ops, _validate
from tokensieve.reference._settings import MAX_FLOAT, Setting, is_used

MAX_VOCABULARY = 2**20
MAX_ROWS = MAX_CODEBOOKS = 65_535  # Each is a dimension of the launch grid, which has this limit.
MAX_CELLS = 2**30  # A row's cells are numbered in 32 bits; element offsets have 64.

_REALS = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32)


def canvas(tokens: Tensor) -> None:
    _validate.indices("tokens", tokens, "[B, C, T]")
    _limits("tokens", tokens)
    _validate.writable("tokens", tokens)


def branches(
    c_logits: Tensor,
    u_logits: Tensor | None,
    guidance_scale: Setting,
    backend: str,
    tokens: Tensor | None = None,
) -> Tensor | None:
    """Check both sets of logits, and return `u_logits` detached, or None if there is no guidance.

    If the canvas `tokens` is given, each set may have more frames than the canvas does.
    """
    _logits("c_logits", c_logits, backend, tokens)
    if not is_used(guidance_scale):
        return None
    u_logits = required(u_logits, guidance_scale)
    _logits("u_logits", u_logits, backend, tokens)
    alike(u_logits, "c_logits", c_logits, whole=tokens is None)
    return _ops.detached(u_logits)


def required(u_logits: Tensor | None, guidance_scale: Setting) -> Tensor:
    if u_logits is None:
        found = "a tensor" if isinstance(guidance_scale, Tensor) else guidance_scale
        raise TypeError(f"u_logits may be None only if guidance_scale is 0, got {found}")
    return u_logits


def alike(u_logits: Tensor, name: str, logits: Tensor, whole: bool = True) -> None:
    """Require `u_logits` to match `logits` in device, dtype and shape.

    If `whole` is false, the only size that must match is the number of classes.
    """
    _validate.on_device("u_logits", u_logits, logits.device)
    if u_logits.dtype != logits.dtype:
        raise TypeError(f"u_logits must be {logits.dtype}, as {name} is, got {u_logits.dtype}")
    if u_logits.shape != logits.shape if whole else u_logits.size(-1) != logits.size(-1):
        raise ValueError(
            f"u_logits must match {name}, of shape {list(logits.shape)}, got {list(u_logits.shape)}"
        )


def classes(name: str, logits: Tensor) -> None:
    vocabulary = logits.shape[-1]
    if not 2 <= vocabulary <= MAX_VOCABULARY:
        raise ValueError(f"{name} must have 2 to {MAX_VOCABULARY:,} classes, got {vocabulary:,}")


def number_or_rows(
    name: str, value: int | Tensor, low: int, tokens: Tensor
) -> tuple[int, Tensor | None]:
    """Check an argument that is either one int or a tensor with an entry for each row.

    Return `(value, None)` for an int, and `(0, vector)` for a tensor, which the kernels clamp.
    """
    if isinstance(value, Tensor) and (value.ndim or value.device == tokens.device):
        vector = value if value.ndim else value.expand(tokens.shape[0])
        per_row(tokens, **{name: vector})
        return 0, vector
    return _validate.integer(name, value, low, _validate.MAX_INT32), None


def per_row(tokens: Tensor, **vectors: Tensor) -> None:
    for name, vector in vectors.items():
        _validate.indices(name, vector, "[B]", tokens.device)
        _one_for_each_row(name, vector, tokens)


def setting(
    name: str, value: Setting, number: Callable[[str, float], float], tokens: Tensor
) -> Setting:
    """Check a tensor with an entry for each row, or else give the value to the check `number`.

    A 0-d tensor is a number if it is on the CPU. On a GPU it is the entry of every row.
    """
    if not isinstance(value, Tensor) or (value.is_cpu and not value.ndim):
        return number(name, cast(float, value))
    vector = _validate.tensor(name, value if value.ndim else value.expand(tokens.shape[0]), "[B]")
    if vector.dtype not in _REALS:
        raise TypeError(
            f"{name} must hold floats of 16 bits or more, int64 or int32, got {vector.dtype}"
        )
    _validate.on_device(name, vector, tokens.device)
    _one_for_each_row(name, vector, tokens)
    return _ops.detached(vector)


def predictions(tokens: Tensor, pred_tokens: Tensor, scores: Tensor, backend: str) -> None:
    _validate.indices("pred_tokens", pred_tokens, "[B, C, T]", tokens.device)
    _validate.floats("scores", scores, "[B, C, T]", backend)
    _validate.on_device("scores", scores, tokens.device)
    like_tokens("pred_tokens", pred_tokens, tokens)
    like_tokens("scores", scores, tokens)


def like_tokens(name: str, value: Tensor, tokens: Tensor) -> None:
    if value.shape != tokens.shape:
        raise ValueError(
            f"{name} must have the shape of tokens, {list(tokens.shape)}, got {list(value.shape)}"
        )


def factor(name: str, value: float) -> float:
    return _validate.number(name, value, -MAX_FLOAT, MAX_FLOAT)


def temperature(name: str, value: float) -> float:
    """Check a temperature. A tiny positive one is raised so that float32 can divide by it."""
    value = _validate.number(name, value, 0, MAX_FLOAT)
    return 1 / MAX_FLOAT if 0 < value < 1 / MAX_FLOAT else value


def top_k(ratio: float, vocabulary: int) -> int:
    ratio = _validate.real("top_k_ratio", ratio)
    if not 0 < ratio <= 1:
        raise ValueError(f"top_k_ratio must be a fraction in (0, 1], got {ratio:g}")
    return math.ceil(ratio * vocabulary)


def ramp(num_step: int, t_shift: float) -> tuple[int, float]:
    """Check a schedule's arguments. A shift below about 10⁻⁷ would divide by zero at t = 1."""
    num_step = _validate.integer("num_step", num_step, 1)
    return num_step, _validate.number("t_shift", t_shift, 1e-6, 1e6)


def generator(value: object) -> None:
    if value is not None and not isinstance(value, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {type(value).__name__}")


def _one_for_each_row(name: str, vector: Tensor, tokens: Tensor) -> None:
    if vector.shape[0] != tokens.shape[0]:
        raise ValueError(
            f"{name} must have shape [{tokens.shape[0]}], an entry for each row of tokens, "
            f"got {list(vector.shape)}"
        )


def _logits(name: str, logits: Tensor, backend: str, tokens: Tensor | None) -> None:
    _validate.floats(name, logits, "[B, C, T, V]", backend)
    _limits(name, logits)
    classes(name, logits)
    rows, codebooks, frames, _ = logits.shape
    if tokens is not None:
        _validate.on_device(name, logits, tokens.device)
        b, c, t = tokens.shape
        if rows != b or codebooks != c or frames < t:
            raise ValueError(
                f"{name} must have shape [{b}, {c}, {t} or more, V] to match tokens, "
                f"got {list(logits.shape)}"
            )


def _limits(name: str, tensor: Tensor) -> None:
    shape = tensor.shape
    if shape[0] > MAX_ROWS or shape[1] > MAX_CODEBOOKS or shape[1] * shape[2] > MAX_CELLS:
        raise ValueError(
            f"{name} may have {MAX_ROWS:,} rows, {MAX_CODEBOOKS:,} codebooks and {MAX_CELLS:,} "
            f"cells in a row, got shape {list(shape)}"
        )
