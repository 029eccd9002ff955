"""The L1 distances, tuned for CPUs: a part at a time is widened into two buffers that stay warm."""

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
    residuals = reference.store_residuals(outputs, inputs)
    return _sums(residuals, previous, with_current=True), residuals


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
