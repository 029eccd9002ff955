"""Measure ops on a real device, or rehearse the steps of a GPU's measurement on a CPU."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tokensieve._ops import Backend
from tokensieve.perf.harness import timing
from tokensieve.perf.harness.timing import Arguments, Reset, Timing

Call = Callable[..., Any]


class Meter:
    backend: Backend = "auto"

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.gpu = torch.cuda.get_device_name(device) if self.on_gpu else None

    @functools.cached_property
    def bandwidth(self) -> float:
        if not self.on_gpu:
            return timing.cpu_bandwidth()
        from tokensieve.perf.harness import bandwidth  # It imports Triton.

        return bandwidth.best(self.device)

    @functools.cached_property
    def host_op_us(self) -> float:
        return timing.host_op_us(self.device)

    def compiled(self, call: Call) -> Call:
        torch.compiler.reset()  # Otherwise many shapes exhaust the recompile limit.
        # Configs that were chosen while other processes shared the GPU must not be kept.
        options: dict[str, Any] = {"autotune_local_cache": False}
        return torch.compile(call, fullgraph=True, dynamic=False, options=options)

    def rotation(self, arguments: Arguments, size: int) -> list[Arguments]:
        return timing.rotation(arguments, size, self.device)

    def eager(
        self, calls: Mapping[str, Call], inputs: Sequence[Arguments], reset: Reset
    ) -> dict[str, Timing]:
        return timing.eager(calls, inputs, self.device, reset)

    def graph(
        self, call: Call, inputs: Sequence[Arguments], reset: Reset, seconds: float | None = None
    ) -> Timing:
        return timing.graph(call, inputs, reset, seconds)

    def peak_bytes(self, call: Call, arguments: Arguments) -> int:
        return timing.peak_bytes(call, arguments)

    def summary(self, seconds: Sequence[float]) -> Timing:
        return timing.summarise(seconds)


class Rehearsal(Meter):
    """It takes a GPU's path through the code, with kernels in the interpreter, and times nothing.

    Every time is a placeholder of 1 µs, and no goal names its machine.
    """

    backend: Backend = "triton"
    _PLACEHOLDER = Timing(median_us=1.0, p10_us=1.0, p90_us=1.0, samples=0)

    def __init__(self) -> None:
        self.device, self.on_gpu, self.gpu = torch.device("cpu"), True, "a rehearsal"
        self.bandwidth, self.host_op_us = 1e12, 1.0

    def compiled(self, call: Call) -> Call:
        return call

    def rotation(self, arguments: Arguments, size: int) -> list[Arguments]:
        return [arguments]

    def eager(
        self, calls: Mapping[str, Call], inputs: Sequence[Arguments], reset: Reset
    ) -> dict[str, Timing]:
        return dict.fromkeys(calls, self._PLACEHOLDER)

    def graph(
        self, call: Call, inputs: Sequence[Arguments], reset: Reset, seconds: float | None = None
    ) -> Timing:
        if reset:
            reset(*inputs[0])
        call(*inputs[0])
        return self._PLACEHOLDER

    def peak_bytes(self, call: Call, arguments: Arguments) -> int:
        return 0

    def summary(self, seconds: Sequence[float]) -> Timing:
        return self._PLACEHOLDER
