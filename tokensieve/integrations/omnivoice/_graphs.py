"""Capture and keep a model's CUDA graphs.

A model has a bounded number of graphs, which share one memory pool. They are captured again after
any change to the model that a replay would miss.
"""

import gc
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from tokensieve.integrations._modules import plain_values

_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process.

Work = TypeVar("Work", bound=Callable[[], None])


def require_capturable(model: nn.Module) -> torch.device:
    """Return the GPU that holds the whole model, or raise if it is offloaded or split."""
    for name, module in model.named_modules():
        hook = getattr(module, "_hf_hook", None)
        for part in getattr(hook, "hooks", [hook]):
            if getattr(part, "offload", False) or type(part).__name__ == "CpuOffload":
                raise ValueError(
                    f"cuda_graph=True cannot capture an offloaded model, as {name or 'this'} is"
                )
    device = next(model.parameters()).device
    for name, tensor in _weights(model):
        if tensor.device != device or device.type != "cuda":
            raise ValueError(
                f"cuda_graph=True needs all of a model on one GPU: {name} is on {tensor.device}"
            )
    return device


class Graphs:
    """Each graph repeats some *work*, which owns the tensors that it reads and writes.

    Work returns nothing, so nothing in the pool outlives a replay, and graphs replay in any order.

    Graphs that were captured on one stream share a cuBLAS workspace, and destroying any of them
    frees it (pytorch/pytorch#193402). So they are only ever dropped all together.
    """

    def __init__(self, most: int = 16) -> None:
        self._most = most
        self._lock = threading.Lock()  # Callers would share a graph's tensors.
        self._state: Hashable = None
        self._capturer: Any = None
        self._entries: dict[Hashable, tuple[Any, Any]] = {}

    def __reduce__(self) -> tuple[type["Graphs"], tuple[int]]:
        """A copy of the model has weights of its own, so it starts with no graphs."""
        return Graphs, (self._most,)

    @contextmanager
    def borrow(
        self, model: nn.Module, key: Hashable, make: Callable[[], Work]
    ) -> Iterator[tuple[Work, Callable[[], None]]]:
        """Yield the work for `key` and a function that replays it, and capture it if it is new.

        `make` builds the work, which must be harmless to run before it has been given inputs.
        """
        with self._lock:
            state = _state_of(model)
            key = key, torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
            is_full = key not in self._entries and len(self._entries) >= self._most
            if state != self._state or is_full:
                self._entries.clear()
            if not self._entries:
                self._capturer, self._state = _Capturer(require_capturable(model)), state
            if key not in self._entries:
                work, pool = make(), next((g.pool() for _, g in self._entries.values()), None)
                try:
                    self._entries[key] = work, self._capturer.capture(work, pool)
                except BaseException:
                    self._entries.clear()  # The unfinished graph is about to be destroyed.
                    raise
            work, graph = self._entries[key]
            try:
                yield work, graph.replay
            finally:
                self._capturer.wait()  # The next caller may be on another stream.


class _Capturer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # A pool's memory is reused only within a stream.

    def capture(self, work: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
        graph, on = torch.cuda.CUDAGraph(), torch.is_autocast_enabled("cuda")
        with (
            _CAPTURING,
            # This selects the device, and restores its stream after a capture that fails.
            torch.cuda.stream(torch.cuda.current_stream(self._device)),
            # Autocast would free its cached weights while the graph still reads them.
            torch.autocast("cuda", enabled=on, cache_enabled=False),
        ):
            # This compiles the kernels. On the capture's stream it would also give cuBLAS a
            # workspace outside the pool, which other users of that stream could free.
            work()
            capturing = torch.cuda.graph(graph, pool, self._stream, "thread_local")
            try:
                with _without_collection(), capturing:
                    work()
            except RuntimeError as error:
                raise RuntimeError(f"cuda_graph=True cannot capture the model: {error}") from error
        return graph

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting an earlier model would destroy its graphs, and that spoils a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def _state_of(model: nn.Module) -> Hashable:
    """Return what a capture fixes. A graph still serves weights that have changed in place."""
    weights = tuple(
        (name, x.device, x.data_ptr(), x.dtype, x.shape, x.stride()) for name, x in _weights(model)
    )
    modules = tuple(
        (id(m), m.training, id(vars(m).get("forward")), *m._forward_pre_hooks, *m._forward_hooks)
        for m in model.modules()
    )
    return weights, modules, plain_values(model)
