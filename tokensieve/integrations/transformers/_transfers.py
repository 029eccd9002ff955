"""Copies between the host and the model's device.

All the bookkeeping is done on the host, where indexing by a mask or reading a number waits for
nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor

_Value = TypeVar("_Value", bound=Tensor | None)


def to_host(values: Sequence[_Value]) -> list[_Value]:
    """Copy small tensors of any dtypes to the host, with one sync. None passes through."""
    far = {n: x for n, x in enumerate(values) if x is not None and not x.is_cpu}
    result = list(values)
    if far:
        raw = [x.contiguous().view(-1).view(torch.uint8) for x in far.values()]
        joined = torch.cat([to_device(part, raw[0].device) for part in raw]).cpu()
        for (n, x), part in zip(far.items(), joined.split([len(x) for x in raw]), strict=True):
            # A clone is aligned for any dtype.
            result[n] = cast(_Value, part.clone().view(x.dtype).view(x.shape))
    return result


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without the sync of a blocking upload.

    On Apple's GPUs the upload does block, because otherwise it could outlive its source.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Return a copy of the rows that `index` names, which may be on the host."""
    return rows.index_select(0, to_device(index, rows.device))


@contextmanager
def on_host() -> Iterator[None]:
    """Create new tensors on the host, even if the user has set another default device."""
    # A default device slows down every call of torch, so it is set only to undo the user's.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
