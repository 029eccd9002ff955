"""Check any Triton kernel on a machine with no GPU.

`checked_interpreter` runs kernels on a CPU, and raises `KernelFault` where a GPU would read out of
bounds or race. `compile_only` compiles them for a GPU, and reports their registers and spills.

Triton decides when it is first imported whether it interprets kernels or compiles them. So the
first needs a process that was started with `TRITON_INTERPRET=1`, and the second needs one that was
not. Both change Triton for all threads until their block ends.

The modules of this package are internal. They do the work through Triton's private APIs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tokensieve.testing.memory import KernelFault
from tokensieve.testing.targets import TARGETS

__all__ = ["CompiledLaunch", "KernelFault", "checked_interpreter", "compile_only"]


class CompiledLaunch(NamedTuple):
    """One launch of a kernel, and the resources that its compiled code needs."""

    kernel: str
    """The kernel's name."""
    grid: tuple[int, ...]
    """The number of programs along each axis."""
    warps: int
    """The number of warps in a program."""
    registers: int
    """The number of registers that a thread uses."""
    spilled: int
    """The bytes of stack that a thread uses on NVIDIA, or its spilled registers on AMD."""
    shared_bytes: int
    """The shared memory that a program uses."""
    assembly: str
    """The PTX or AMDGCN text."""


@contextmanager
def checked_interpreter(*, seed: int = 0, allow_float_atomics: bool = False) -> Iterator[None]:
    """Run the block's kernels on the CPU, and raise `KernelFault` if one does something undefined.

    That is an access outside the tensors that the kernel was given, a race between programs, a
    missing barrier or a deadlock. `torch.empty` is filled with NaN or the largest integer within
    the block, so that an output which the kernel never writes cannot be right by chance. Where
    blocks are nested, the arguments of the innermost apply.

    Args:
        seed: It decides the order in which programs start and take turns.
        allow_float_atomics: Whether to allow an atomic addition of floats, whose rounding depends
            on the order in which the programs run.
    """
    from tokensieve.kernels import _device
    from tokensieve.testing import interpreter

    checked = interpreter.checked(seed=seed, float_atomics=allow_float_atomics)
    with checked, _device.enter(torch.device("cpu")):
        yield


@contextmanager
def compile_only(target: str = "sm_90") -> Iterator[list[CompiledLaunch]]:
    """Compile the block's kernels for a GPU, and run none of them.

    Pass CPU tensors of the real shapes, dtypes and strides. Triton specialises each launch as it
    would on the GPU, and raises as it would there if the kernel does not compile or does not fit.

    Args:
        target: The architecture, such as `"sm_80"`, `"sm_90"`, `"sm_100"` or `"gfx942"`.

    Yields:
        A list, which gains a `CompiledLaunch` at each launch.
    """
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    from tokensieve.testing import autotuned, recorder

    launches: list[CompiledLaunch] = []

    def note(launch: recorder.Launch) -> None:
        launches.append(CompiledLaunch(*(getattr(launch, name) for name in CompiledLaunch._fields)))

    with recorder.compiling(target, note) as patches:
        autotuned.try_every_config(patches)
        yield launches
