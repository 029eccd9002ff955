"""Helpers for reading only the needed rows of logits on a CPU, in batches that fit in its cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokensieve.reference._masked import is_allowed

CACHED_LOGITS = 2**19


def parts(wanted: Tensor, vocabulary: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield the indices of the true entries, in batches whose logits fit in the cache."""
    if len(indices := wanted.nonzero()):
        for part in indices.split(max(CACHED_LOGITS // vocabulary, 1)):
            yield part.unbind(1)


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
