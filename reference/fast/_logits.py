"""Helpers for reading only the needed rows of logits on a CPU, in batches that fit in its cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokensieve.reference._masked import is_allowed
from tokensieve.reference._settings import Setting, factors, temperatures

CACHED_LOGITS = 2**19


def parts(
    wanted: Tensor, logits: Tensor, guidance: Setting, temperature: Setting
) -> Iterator[tuple[tuple[Tensor, ...], float, float]]:
    """Yield the indices of the true entries, in batches whose logits fit in the cache.

    Each batch comes with its guidance and temperature as numbers. If either is a tensor, each row
    is split into the batches that it has alone.
    """
    if isinstance(guidance, Tensor) or isinstance(temperature, Tensor):
        rows = wanted.nonzero().split(wanted.flatten(1).sum(1).tolist())
        settings = (guidance, factors), (temperature, temperatures)
        columns = (
            torch.as_tensor(clamped(x, logits)).flatten().tolist()
            if isinstance(x, Tensor)
            else [x] * len(rows)
            for x, clamped in settings
        )
        groups = list(zip(rows, *columns, strict=True))
    else:
        groups = [(wanted.nonzero(), guidance, temperature)]
    size = max(CACHED_LOGITS // logits.shape[-1], 1)
    for indices, own_guidance, own_temperature in groups:
        for start in range(0, len(indices), size):
            yield indices[start : start + size].unbind(1), own_guidance, own_temperature


def copy_rows(logits: Tensor, index: Sequence[Tensor]) -> Tensor:
    """Return `logits[index]`. This copies whole rows, and indexing copies single values."""
    *sizes, vocabulary = logits.shape
    *strides, class_stride = logits.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    starts = torch.stack([at * stride for at, stride in zip(index, strides, strict=True)]).sum(0)
    return logits.as_strided((span, vocabulary), (1, class_stride)).index_select(0, starts)


def allows_all(logits: Tensor) -> bool:
    """Return whether `is_allowed` holds for every logit.

    On a CPU this one reduction is several times cheaper than building the mask.
    """
    return bool(is_allowed(logits.amin()))
