"""Check that Triton can run on a device, and make it current. Every launcher starts here."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

from tokensieve.autotune import Gpu

# Triton decides when it is imported, so its own functions are a surer sign than the environment.
INTERPRETING = not isinstance(tl.sum, triton.JITFunction)

# Few multiprocessors, so that small inputs exercise both the grids and the loops.
INTERPRETER = Gpu("interpreter", multiprocessors=4, shared_bytes=65_536)


def enter(device: torch.device) -> AbstractContextManager[Gpu]:
    """Make `device` current and describe it, or raise if Triton cannot run there.

    Call it as `_device.enter`: the tools in `tokensieve/testing` replace it.
    """
    if device.type == "cuda" and not INTERPRETING:
        gpu = _describe(device.index)
        if device.index == torch.cuda.current_device():  # The usual case needs no guard.
            return nullcontext(gpu)
        return _within(torch.cuda.device(device.index), gpu)
    if device.type not in ("cpu", "cuda") or not INTERPRETING:
        raise ValueError(
            f"backend='triton' got tensors on {device}. It needs GPU tensors, or CPU tensors "
            "with TRITON_INTERPRET=1 set before Triton is first imported"
        )
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7):
        raise ValueError(
            "backend='triton' needs Triton 3.7 or later to run in the interpreter, "
            f"got {triton.__version__}"
        )
    return _within(np.errstate(all="ignore"), INTERPRETER)  # A GPU does not warn about NaN either.


@contextmanager
def _within(guard: AbstractContextManager[object], gpu: Gpu) -> Iterator[Gpu]:
    with guard:
        yield gpu


@functools.cache
def _describe(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    shared_bytes = getattr(properties, "shared_memory_per_block_optin", 0)  # Not on ROCm.
    gpu = Gpu(properties.name, properties.multi_processor_count, shared_bytes or 65_536)
    if torch.version.hip:
        return gpu._replace(float32_dot="ieee")
    return gpu if properties.major >= 8 else gpu._replace(float32_dot="ieee", tensor_cores=False)
