"""This module has the L1 distances and the forecast, tuned for CPUs.

The distances take one part of a stream at a time, in float32 buffers that stay in the CPU's cache.
On other devices they run the reference. The forecast works in place on its result, so it makes no
temporary.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokensieve.reference import step_cache as reference
from tokensieve.reference._dtypes import wide
from tokensieve.reference.fast._cosines import as_array

PART = 2**19  # Smaller parts lose more to PyTorch's calls than they win in the cache.
SMALL = 2**15  # Up to this many values, NumPy's cheaper calls win more than its slower sums lose.


def relative_l1(current: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
    if not current[0].is_cpu:
        return reference.relative_l1(current, previous)
    change, size, _ = _sums(current, previous, with_current=False)
    ratio = change / size if size else change * math.inf  # As in PyTorch, 0 / 0 is NaN.
    return torch.scalar_tensor(ratio, dtype=wide(*current, *previous), device="cpu")


def l1_sums(
    current: Sequence[Tensor], previous: Sequence[Tensor], copy: bool
) -> tuple[Tensor, list[Tensor]]:
    if not current[0].is_cpu:
        return reference.l1_sums(current, previous, copy)
    sums = _sums(current, previous, with_current=True)
    result = current[0].new_tensor(sums, dtype=wide(*current, *previous))
    return result, reference.snapshot(current) if copy else []


def residual_sums(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], previous: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    residuals = reference.first_block_residuals(outputs, inputs)
    return l1_sums(residuals, previous, False)[0], residuals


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


def _sums(current: Sequence[Tensor], previous: Sequence[Tensor], with_current: bool) -> list[float]:
    """Return Σ|current − previous|, Σ|previous| and, if asked, Σ|current|.

    The parts are added in float64, or thousands of them would add an error of their own.
    """
    if (longest := max(map(Tensor.numel, current))) <= SMALL:
        return _small_sums(current, previous, with_current)
    dtype, size = wide(*current, *previous), min(longest, PART)
    is_wide = all(x.dtype == dtype for x in (*current, *previous))
    buffers = [current[0].new_empty(size, dtype=dtype) for _ in range(1 if is_wide else 2)]
    change = before = now = 0.0
    for x, y in zip(map(Tensor.flatten, current), map(Tensor.flatten, previous), strict=True):
        parts = zip(x.split(size), y.split(size), strict=True) if x.numel() > size else [(x, y)]
        for a, b in parts:
            own = buffers if a.numel() == size else [z[: a.numel()] for z in buffers]
            if is_wide:
                change += torch.sub(a, b, out=own[0]).abs_().sum().item()
                before += torch.abs(b, out=own[0]).sum().item()
            else:
                change += own[0].copy_(a).sub_(own[1].copy_(b)).abs_().sum().item()
                before += own[1].abs_().sum().item()
            if with_current:
                now += own[0].copy_(a).abs_().sum().item()
    return [change, before, now]


@np.errstate(all="ignore")
def _small_sums(
    current: Sequence[Tensor], previous: Sequence[Tensor], with_current: bool
) -> list[float]:
    change = before = now = 0.0
    for a, b in zip(map(as_array, current), map(as_array, previous), strict=True):
        buffer = a - b
        change += float(np.abs(buffer, out=buffer).sum())
        before += float(np.abs(b, out=buffer).sum())
        if with_current:
            now += float(np.abs(a, out=buffer).sum())
    return [change, before, now]
