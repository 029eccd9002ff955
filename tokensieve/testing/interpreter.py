"""Run kernels in Triton's interpreter, and check and count every memory access that they make."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tokensieve.autotune import Gpu
from tokensieve.kernels import _device
from tokensieve.testing import _memos, arithmetic, autotuned
from tokensieve.testing._patching import Patches
from tokensieve.testing.memory import KernelFault, Memory
from tokensieve.testing.scheduler import Scheduler

Builder = interpreter.InterpreterBuilder


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes that one launch asked for, by argument name. Caches would serve some of them."""

    kernel: str
    read: dict[str, int]
    written: dict[str, int]


class _Block(NamedTuple):
    """The settings of one `checked` block, and the traffic of its launches."""

    random: np.random.Generator
    scheduler: Scheduler
    float_atomics: bool
    traffic: list[Traffic]


_OPEN: list[_Block] = []
"""The blocks that are open, with the innermost last. Only the outermost changes Triton."""


@contextmanager
def checked(
    gpu: Gpu = _device.INTERPRETER, seed: int = 0, resident: int = 3, float_atomics: bool = False
) -> Iterator[list[Traffic]]:
    """Interpret launches with `gpu`'s configs, raising `KernelFault` on undefined behaviour.

    Programs start in an order shuffled by `seed`, and `resident` of them take turns at a time.
    Fresh tensors, and masked lanes of a load with no `other`, hold poison. Yields a list that
    gains an entry per launch. A floating-point atomic is a fault unless `float_atomics` is set.
    Where blocks are nested, the settings of the innermost apply.
    """
    if not _device.INTERPRETING:
        raise RuntimeError("set TRITON_INTERPRET=1 before Triton is first imported")

    @contextmanager
    def enter(device: torch.device) -> Iterator[Gpu]:
        with np.errstate(all="ignore"), _poisoned_allocations():
            yield gpu

    with Patches() as patches:
        patches.replace(_device, "enter", enter)
        if not _OPEN:
            arithmetic.install(patches)
            _memos.install(patches)
            autotuned.try_every_config(patches)
            _repair_interpreter(patches)
            _watch_memory(patches)
        random = np.random.default_rng(seed)
        _OPEN.append(_Block(random, Scheduler(resident, random), float_atomics, []))
        patches.callback(_OPEN.pop)
        yield _OPEN[-1].traffic


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """In deterministic mode, `torch.empty` fills with NaN or the largest integer."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


def _repair_interpreter(patches: Patches) -> None:
    @patches.around(interpreter, "_patch_lang_tensor")
    def allow_loop_bounds(original: Any, tensor: Any, scope: Any) -> None:
        original(tensor, scope)  # Triton 3.6's `__index__` fails on NumPy 2.4.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # Each call of a helper patches the whole language again, which is most of the run time.
    prepared: set[int] = set()

    @patches.around(interpreter.GridExecutor, "__call__")
    def launch(original: Any, *args: Any, **kwargs: Any) -> None:
        prepared.clear()
        original(*args, **kwargs)

    @patches.around(interpreter, "_patch_lang")
    def prepare_once(original: Any, function: Any) -> Any:
        if id(function.__globals__) in prepared:
            return None
        prepared.add(id(function.__globals__))
        return original(function)

    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)  # Slow, and inert.
    patches.replace(builder, "options", options)


def _watch_memory(patches: Patches) -> None:
    memory = Memory([])
    current: Any = None

    @patches.around(interpreter.GridExecutor, "__call__")
    def launch(original: Any, executor: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal current
        current, name = executor, executor.fn.__name__
        try:
            original(executor, *args, **kwargs)
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, KernelFault):
                cause = cause.__cause__  # The interpreter wraps an error once per helper.
            if cause is None:
                raise
            raise KernelFault(f"{name}: {cause}") from error
        buffers = memory.buffers
        read = {buffer.name: buffer.bytes_read for buffer in buffers}
        for block in _OPEN:
            block.traffic.append(Traffic(name, read, {b.name: b.bytes_written for b in buffers}))

    @patches.around(interpreter.GridExecutor, "_init_args_hst")
    def bind(original: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        nonlocal memory
        args, kwargs = original(executor, args, kwargs)
        named = [*zip(executor.arg_names, args, strict=False), *kwargs.items()]
        memory = Memory(tensor for argument in named for tensor in _tensors(*argument))
        return args, kwargs

    @patches.around(Builder, "set_grid_dim")
    def take_over(original: Any, builder: Any, *grid: int) -> None:
        """The executor is about to call its kernel once per program. The first call runs all."""
        original(builder, *grid)
        executor, kernel = current, current.fn

        def run_program(index: int, arguments: dict[str, Any]) -> None:
            builder.set_grid_idx(*map(int, np.unravel_index(index, grid)))
            memory.start_program()
            kernel(**arguments)

        def run_all(**arguments: Any) -> None:
            executor.fn = lambda **_: None
            order = _OPEN[-1].random.permutation(math.prod(grid))
            _OPEN[-1].scheduler.run(functools.partial(run_program, i, arguments) for i in order)

        executor.fn = run_all

    patches.replace(Builder, "create_barrier", lambda *_: memory.barrier())

    @patches.around(Builder, "create_masked_load")
    def load(
        original: Any, builder: Any, at: Any, mask: Any, other: Any, *rest: Any, **hints: Any
    ) -> Any:
        memory.load(_active(at, mask))
        return original(builder, at, mask, _poison(at) if other is None else other, *rest, **hints)

    @patches.around(Builder, "create_masked_store")
    def store(original: Any, builder: Any, at: Any, value: Any, mask: Any, *rest: Any) -> Any:
        memory.store(_active(at, mask), _active(value, mask))
        return original(builder, at, value, mask, *rest)

    def atomic(builder: Any, addresses: NDArray[Any], order: Any) -> None:
        place, program = builder.grid_idx, memory.program
        _OPEN[-1].scheduler.give_way()
        builder.set_grid_idx(*place)
        memory.program = program
        memory.atomic(addresses, acquire="ACQUIRE" in order.name, release="RELEASE" in order.name)

    @patches.around(Builder, "create_atomic_rmw")
    def modify(original: Any, builder: Any, op: Any, at: Any, x: Any, mask: Any, *rest: Any) -> Any:
        if op.name == "FADD" and not _OPEN[-1].float_atomics:
            raise KernelFault("a floating-point atomic makes the result depend on timing")
        atomic(builder, _active(at, mask), rest[0])
        if op.name != "ADD" or x.data.any():  # Adding zero is how a program polls.
            _OPEN[-1].scheduler.note_progress()
        return original(builder, op, at, x, mask, *rest)

    @patches.around(Builder, "create_atomic_cas")
    def swap(original: Any, builder: Any, at: Any, old: Any, new: Any, *rest: Any) -> Any:
        atomic(builder, at.data.ravel(), rest[0])
        found = original(builder, at, old, new, *rest)
        if (found.data == old.data).any():
            _OPEN[-1].scheduler.note_progress()
        return found


def _tensors(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors of one argument, which may be a tuple or a descriptor, by name."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, TensorDescriptor | TensorWrapper):
        yield from _tensors(name, value.base)
    elif isinstance(value, tuple):
        for field, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from _tensors(f"{name}.{field}", item)


def _active(handle: Any, mask: Any) -> NDArray[Any]:
    data, lanes = np.broadcast_arrays(handle.data, mask.data)
    active: NDArray[Any] = data[lanes.astype(bool)]
    return active


def _poison(pointers: Any) -> Any:
    """Return values with all bits set, which is NaN in any float type and −1 in a signed one."""
    element = pointers.get_element_ty()
    dtype = interpreter._get_np_dtype(element)
    ones = np.full(pointers.data.shape, -1, f"i{dtype.itemsize}")
    return interpreter.TensorHandle(ones.view(dtype), element)
