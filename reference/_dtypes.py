"""The dtype that the references compute in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def wide(*tensors: Tensor) -> torch.dtype:
    """Return float64 if any of the tensors has that dtype, and otherwise float32."""
    return torch.float64 if torch.float64 in [x.dtype for x in tensors] else torch.float32


def no_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context in which autocast is off for the tensor's device."""
    on = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return torch.autocast(tensor.device.type, enabled=False) if on else nullcontext()
