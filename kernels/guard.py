"""The device guard, in its public form for a launcher in another package."""

from contextlib import AbstractContextManager

import torch

from tokensieve.autotune import Gpu
from tokensieve.kernels import _device

__all__ = ["on_device"]


def on_device(device: torch.device) -> AbstractContextManager[Gpu]:
    """Make `device` current for a block, and yield the `Gpu` that a config lookup takes.

    It raises ValueError if Triton cannot run there. While a command checks or compiles kernels on a
    CPU, it yields the GPU that they are meant for.
    """
    return _device.enter(device)
