"""These are the tensor passes of the step caches, written in plain PyTorch.

They define what the kernels compute, and in float64 they are the oracle of the parity checks. Each
argument is a list with one tensor for each stream. The rules that decide from their results whether
to skip a step are in `step_cache_rules.py`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tokensieve.reference._dtypes import wide


def relative_l1(current: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
    """Return Σ|current − previous| / Σ|previous|, summed over all elements of all streams."""
    change, size = _l1_sums(current, previous)
    return change / size


def l1_sums(
    current: Sequence[Tensor], previous: Sequence[Tensor], copy: bool
) -> tuple[Tensor, list[Tensor]]:
    """Return (Σ|current − previous|, Σ|previous|, Σ|current|), and a copy of `current` if asked."""
    dtype = wide(*current, *previous)
    own_size = _total([x.abs().sum(dtype=dtype) for x in current])
    return torch.stack([*_l1_sums(current, previous), own_size]), snapshot(current) if copy else []


def residual_sums(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], previous: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Return the `l1_sums` of the residuals against the `previous` ones, and the residuals."""
    residuals = first_block_residuals(outputs, inputs)
    return l1_sums(residuals, previous, False)[0], residuals


def first_block_residuals(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return output − input. This may overflow, which makes FirstBlockCache compute the step."""
    return [(y - x).to(y.dtype).contiguous() for y, x in zip(outputs, inputs, strict=True)]


def magnitude_ratio(current: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
    """Return the mean of ‖current‖ / ‖previous‖ over all tokens. 0 / 0 counts as a ratio of 1."""
    dtype, ratios = wide(*current, *previous), []
    for pair in zip(current, previous, strict=True):
        now, before = (vector_norm(x, dim=-1, dtype=dtype).flatten() for x in pair)
        ratios.append((now / before).masked_fill((now == 0) & (before == 0), 1))
    return torch.cat(ratios).mean()


def snapshot(streams: Sequence[Tensor]) -> list[Tensor]:
    """Return a contiguous copy of each stream."""
    return [x.clone(memory_format=torch.contiguous_format) for x in streams]


def store_residuals(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return output − input, in the output's dtype."""
    return [_rounded(y - x, y.dtype) for y, x in zip(outputs, inputs, strict=True)]


def apply_residuals(residuals: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return input + residual, in the residual's dtype."""
    return [_rounded(x + r, r.dtype) for r, x in zip(residuals, inputs, strict=True)]


def apply_forecast(
    residuals: Sequence[Tensor],
    earlier: Sequence[Tensor],
    inputs: Sequence[Tensor],
    ahead: int,
    gap: int,
) -> list[Tensor]:
    """Return input + the linear forecast of the residual, in the residual's dtype.

    With residuals r₁ and r₂ from steps s₁ < s₂, the forecast for step s is
    r₂ + (r₂ − r₁)·(s − s₂) / (s₂ − s₁). This is the first order of TaylorSeer (Liu et al., ICCV
    2025). `residuals` holds r₂, `earlier` holds r₁, `ahead` is s − s₂, and `gap` is s₂ − s₁.
    """
    results = []
    for r2, r1, x in zip(residuals, earlier, inputs, strict=True):
        latest = r2.to(wide(r2, r1, x))
        # The divisor is a tensor because on a GPU, PyTorch multiplies by a number's reciprocal.
        forecast = latest + (latest - r1) * ahead / latest.new_full((), gap)
        results.append(_rounded(forecast + x, r2.dtype))
    return results


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a temporary to `dtype`. float16 saturates, as in the models that clip their streams."""
    result, largest = x.to(dtype).contiguous(), torch.finfo(dtype).max
    return result.clamp_(-largest, largest) if dtype == torch.float16 else result


def _l1_sums(current: Sequence[Tensor], previous: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    dtype = wide(*current, *previous)
    changes = [(a.to(dtype) - b).abs_().sum() for a, b in zip(current, previous, strict=True)]
    return _total(changes), _total([b.abs().sum(dtype=dtype) for b in previous])


def _total(sums: list[Tensor]) -> Tensor:
    return torch.stack(sums).sum()
