"""Rows of logits for a CPU: only those that are needed, and a cache-full at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

CACHED_LOGITS = 2**19


def parts(wanted: Tensor, vocabulary: int) -> Iterator[tuple[Tensor, ...]]:
    """The indices of the true entries, in runs."""
    if len(indices := wanted.nonzero()):
        for part in indices.split(max(CACHED_LOGITS // vocabulary, 1)):
            yield part.unbind(1)


def copy_rows(logits: Tensor, index: Sequence[Tensor]) -> Tensor:
    """`logits[index]`, which takes a value at a time, by whole rows."""
    *sizes, vocabulary = logits.shape
    *strides, class_stride = logits.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    starts = torch.stack([at * stride for at, stride in zip(index, strides, strict=True)]).sum(0)
    return logits.as_strided((span, vocabulary), (1, class_stride)).index_select(0, starts)


def allows_all(logits: Tensor) -> bool:
    """Whether `is_allowed` holds throughout. On a CPU a mask costs several times as much."""
    return float(logits.amin()) > torch.finfo(logits.dtype).min
