"""This module has the L1 distances and the forecast, tuned for CPUs.

The distances convert one part of a stream at a time to float32, in two buffers that stay in the
CPU's cache. The forecast works in place on its result, so it makes no temporary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokensieve.reference import step_cache as reference
from tokensieve.reference._dtypes import wide

PART = 2**19  # Smaller parts lose more to PyTorch's calls than they win in the cache.


def relative_l1(current: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
    sums = _sums(current, previous, with_current=False)
    return sums[0] / sums[1]


def l1_sums(
    current: Sequence[Tensor], previous: Sequence[Tensor], copy: bool
) -> tuple[Tensor, list[Tensor]]:
    return _sums(current, previous, with_current=True), reference.snapshot(current) if copy else []


def residual_sums(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], previous: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    residuals = reference.first_block_residuals(outputs, inputs)
    return _sums(residuals, previous, with_current=True), residuals


def apply_forecast(
    residuals: Sequence[Tensor],
    earlier: Sequence[Tensor],
    inputs: Sequence[Tensor],
    ahead: int,
    gap: int,
) -> list[Tensor]:
    """A bfloat16 forecast is rounded to its dtype, like any residual, before the input is added.

    Both ops compute in float32 internally. Keeping float32 between them would make this slower than
    the plain formula, which rounds four times. Other dtypes get the reference's bits, because in
    float16 the forecast alone could overflow where its sum with the input does not.
    """
    results = []
    for r2, r1, x in zip(residuals, earlier, inputs, strict=True):
        if r2.dtype == torch.float16 or not r2.dtype == r1.dtype == x.dtype:
            results += reference.apply_forecast([r2], [r1], [x], ahead, gap)
            continue
        forecast = r2.new_empty(r2.shape)
        if r2.dtype == torch.bfloat16:
            torch.lerp(r2, r1, -ahead / gap, out=forecast)
        else:
            change = torch.sub(r2, r1, out=forecast)
            torch.addcdiv(r2, change, r2.new_full((), gap), value=ahead, out=forecast)
        results.append(forecast.add_(x))
    return results


def _sums(current: Sequence[Tensor], previous: Sequence[Tensor], with_current: bool) -> Tensor:
    largest = max(1, *(x.numel() for x in current))
    size = min(largest, PART) if current[0].is_cpu else largest
    buffers = current[0].new_empty((2, size), dtype=wide(*current, *previous)).unbind()
    sums = []
    for x, y in zip(current, previous, strict=True):
        for a, b in zip(x.flatten().split(size), y.flatten().split(size), strict=True):
            now, before = buffers if a.numel() == size else (z[: a.numel()] for z in buffers)
            sums += [now.copy_(a).sub_(before.copy_(b)).abs_().sum(), before.abs_().sum()]
            if with_current:
                sums.append(now.copy_(a).abs_().sum())
    # In float64, or thousands of parts would add an error of their own.
    parts = torch.stack(sums).view(-1, 3 if with_current else 2)
    return parts.sum(0, dtype=torch.float64 if parts.is_cpu else None).to(parts.dtype)
