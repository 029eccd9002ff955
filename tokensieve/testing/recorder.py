"""Compile what the real launchers launch, for a GPU that is not there, and record the results.

A stand-in driver lets Triton specialise and compile each launch as it would on the target. Nothing
runs, so tensors may be uninitialised, or on the meta device, where a host sync raises.
"""

import dataclasses
import functools
import importlib
import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokensieve import _torch, kernels
from tokensieve.autotune import Gpu
from tokensieve.kernels import _device, _plans
from tokensieve.testing._patching import Patches
from tokensieve.testing.memory import KernelFault
from tokensieve.testing.sums import uneven_sums
from tokensieve.testing.targets import TARGETS, Target

MAX_GRID = (2**31 - 1, 65_535, 65_535)


class Launch(NamedTuple):
    """One launch, and the code compiled for it."""

    kernel: str
    grid: tuple[int, ...]
    variant: str
    """A hash that is equal for launches that share one compile."""
    warps: int
    registers: int
    spilled: int
    """The bytes of stack per thread on NVIDIA, or the number of spilled registers on AMD."""
    shared_bytes: int
    assembly: str
    """The PTX or AMDGCN text."""

    @property
    def widest_load(self) -> int:
        """The most bytes that one PTX instruction reads from global memory for a thread."""
        loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", self.assembly)
        copies = re.findall(r"cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\w+)", self.assembly)
        sizes = [int(lanes or 1) * int(bits) // 8 for lanes, bits in loads]
        return max([*sizes, *(int(size, 0) for size in copies)], default=0)


@dataclasses.dataclass
class Recording:
    launches: list[Launch] = dataclasses.field(default_factory=list)
    torch_ops: list[str] = dataclasses.field(default_factory=list)
    """The PyTorch ops besides allocations and views, each of which would be a hidden launch."""
    allocated_bytes: int = 0
    """The bytes of the scratch and the outputs together."""

    @property
    def compiles(self) -> int:
        return len({launch.variant for launch in self.launches})

    def note_op(self, op: Any, result: Any) -> None:
        name = op.overloadpacket.__name__
        if name in ("empty", "empty_like", "empty_strided", "new_empty"):
            self.allocated_bytes += result.nbytes
        elif not op.is_view or name == "lift_fresh":  # The mark of `torch.tensor(a_list)`.
            self.torch_ops.append(name)


def hash_kernels_in_order() -> None:
    """Make processes agree on the keys of Triton's disk cache, so that one can compile for another.

    Before Triton 3.8, a kernel's key depends on which of its helpers were hashed before it.
    """
    for found in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        module = importlib.import_module(found.name)
        for value in list(vars(module).values()):
            if isinstance(value, triton.JITFunction):
                hash(value)


@contextmanager
def idle_driver(target: str | Target) -> Iterator[Patches]:
    """Within this, launches are compiled for a target, or one of `TARGETS`, and then dropped."""
    if _device.INTERPRETING:
        raise RuntimeError(
            "Triton cannot compile under TRITON_INTERPRET=1: use a process without it"
        )
    target = TARGETS[target] if isinstance(target, str) else target
    with Patches() as patches:
        patches.replace(_device, "enter", lambda _: nullcontext(target.gpu))
        patches.replace(triton.runtime.driver, "_active", _Driver(target))
        _plans.forget()  # A plan belongs to the driver that it was made with.
        patches.callback(_plans.forget)
        yield patches


@contextmanager
def without_launches(gpu: Gpu) -> Iterator[None]:
    """Within this, launchers run as for `gpu`, and no kernel is compiled or interpreted."""
    with Patches() as patches, _plans.suspended():
        patches.replace(_device, "enter", lambda _: nullcontext(gpu))
        patches.replace(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
        yield


@contextmanager
def compiling(target: str | Target, note: Callable[[Launch], None]) -> Iterator[Patches]:
    """Compile the launches of a block as `idle_driver` does, and give each to `note`."""
    with idle_driver(target) as patches, _plans.suspended():

        @patches.around(triton.JITFunction, "run")
        def run(original: Any, function: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
            def checked_grid(arguments: dict[str, Any]) -> tuple[int, ...]:
                sizes = tuple(grid(arguments) if callable(grid) else grid)
                if any(not 0 < size <= most for size, most in zip(sizes, MAX_GRID, strict=False)):
                    raise ValueError(f"{function.__name__}: a GPU cannot launch the grid {sizes}")
                launched.append(sizes)
                return sizes

            launched: list[tuple[int, ...]] = []
            kernel = original(function, *args, grid=checked_grid, **kwargs)
            note(_describe(kernel)._replace(grid=launched[0] if launched else ()))
            return kernel

        yield patches


@contextmanager
def recording(target: str | Target, even_sums: bool = True) -> Iterator[Recording]:
    """Record the launches of a block, and what the launchers ask of PyTorch between them.

    With `even_sums`, a sum whose last bit may differ between threads is a fault.
    """
    record = Recording()

    def note(launch: Launch) -> None:
        if even_sums and _uneven_sums(launch.assembly):
            raise KernelFault(f"{launch.kernel}: a product goes straight into a sum across threads")
        record.launches.append(launch)

    with compiling(target, note) as patches:

        @patches.around(_device, "enter")
        @contextmanager
        def enter(original: Any, device: torch.device) -> Iterator[Gpu]:
            with original(device) as gpu, _torch.watching_ops(record.note_op):
                yield gpu

        yield record


class _Driver:
    """As much of a Triton driver as a launch needs."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.utils = self

    def get_current_target(self) -> Any:
        return GPUTarget(self._target.backend, self._target.architecture, self._target.warp_size)

    def get_current_device(self) -> str:
        return self._target.gpu.name  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": self._target.gpu.shared_bytes}

    def load_binary(self, *_: object) -> tuple[object, object, int, int, int]:
        """Return the module, the function, registers, spills, and the most threads in a program."""
        return object(), object(), 0, 0, 1024

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, *_: object) -> Any:
        return lambda *_: None


_uneven_sums = functools.cache(uneven_sums)


@functools.cache
def _describe(kernel: Any) -> Launch:
    if "cubin" in kernel.asm:
        assembly = kernel.asm["ptx"]
        report, labels = _resource_usage(kernel.asm["cubin"]), ("REG", "STACK")
    else:
        report = assembly = kernel.asm["amdgcn"]
        labels = ("vgpr_count", "vgpr_spill_count")
    registers, spilled = (int(re.findall(rf"\b{label}:\s*(\d+)", report)[0]) for label in labels)
    facts = kernel.metadata
    return Launch(
        facts.name, (), facts.hash, facts.num_warps, registers, spilled, facts.shared, assembly
    )


def _resource_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
