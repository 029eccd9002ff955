"""Copies between the host and the model's device.

All the bookkeeping is done on the host, where a mask index or an `int()` waits for nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Small tensors of any dtypes, for one sync."""
    raw = [x.contiguous().view(-1).view(torch.uint8) for x in tensors if not x.is_cpu]
    if not raw:
        return list(tensors)
    joined = torch.cat([to_device(part, raw[0].device) for part in raw]).cpu()
    parts = iter(joined.split([len(part) for part in raw]))
    # A clone is aligned for any dtype.
    return [x if x.is_cpu else next(parts).clone().view(x.dtype).view(x.shape) for x in tensors]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A blocking upload would be a sync. On Apple's GPUs the other kind may outlive its source."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")
