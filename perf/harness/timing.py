"""Time calls. Each result is microseconds per call: a median, and the 10th and 90th percentiles."""

import math
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from tokensieve.perf.harness.streams import capture

Arguments = tuple[Any, ...]
Reset = Callable[..., None] | None

MIN_SAMPLES, MAX_SAMPLES, SECONDS = 15, 200, 2.0
MAX_COPIES, SECONDS_PER_GRAPH = 256, 0.05


class Timing(TypedDict):
    median_us: float
    p10_us: float
    p90_us: float
    samples: int


def rotation(arguments: Arguments, size: int, device: torch.device) -> list[Arguments]:
    """Return enough copies of inputs of `size` bytes that each leaves the cache before its turn."""
    on_gpu = device.type == "cuda"
    cache = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else 32 * 2**20
    copies = min(math.ceil(3 * cache / size), MAX_COPIES) - 1
    clones = (
        tuple(a.clone() if torch.is_tensor(a) else a for a in arguments) for _ in range(copies)
    )
    return [arguments, *clones]


def eager(
    calls: Mapping[str, Callable[..., Any]],
    inputs: Sequence[Arguments],
    device: torch.device,
    reset: Reset = None,
) -> dict[str, Timing]:
    """Return each call's wall time, up to the device's last result. The calls take turns."""

    def once(call: Callable[..., Any], arguments: Arguments) -> float:
        if reset:
            reset(*arguments)
        return eager_seconds(call, arguments, device)

    for call in calls.values():
        once(call, inputs[0])
    round_seconds = sum(once(call, inputs[0]) for call in calls.values())
    samples: dict[str, list[float]] = {name: [] for name in calls}
    turns = list(calls.items()) * _sample_count(round_seconds)
    for turn, (name, call) in enumerate(turns, start=1):
        samples[name].append(once(call, inputs[turn % len(inputs)]))
    return {name: summarise(seconds) for name, seconds in samples.items()}


def eager_seconds(call: Callable[..., Any], arguments: Arguments, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call(*arguments)
    synchronize(device)
    return time.perf_counter() - start


def graph(
    call: Callable[..., Any],
    inputs: Sequence[Arguments],
    reset: Reset = None,
    seconds: float | None = None,
) -> Timing:
    """Return the device time of one call, from replays of a graph that calls it on every input.

    A slow call takes fewer inputs: the L2 matters little to it, and its graph would be huge.
    """
    for _ in range(2):  # The first call compiles the kernels, and the second makes the plan.
        call(*inputs[0])
    one_call = eager_seconds(call, inputs[0], torch.device("cuda"))
    inputs = inputs[: math.ceil(SECONDS_PER_GRAPH / one_call)]

    def sweep() -> None:
        for arguments in inputs:
            call(*arguments)

    def restore() -> None:
        for arguments in inputs:
            if reset:
                reset(*arguments)

    recorded, _ = capture(sweep)
    restoring = capture(restore)[0] if reset else None

    def once() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        recorded.replay()  # Keeps the GPU busy while the host queues the timed replay.
        if restoring:
            restoring.replay()
        start.record()
        recorded.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return summarise([once() / len(inputs) for _ in range(_sample_count(once(), seconds))])


def peak_bytes(call: Callable[..., Any], arguments: Arguments) -> int:
    """Return the most GPU memory that a call holds beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*arguments)
    return torch.cuda.max_memory_allocated() - before


def cpu_bandwidth() -> float:
    """Return the bytes read and written per second by a copy far larger than any cache."""
    source = torch.ones(2**29, dtype=torch.uint8)
    timing = eager({"": torch.empty_like(source).copy_}, [(source,)], source.device)[""]
    return 2 * source.nbytes / timing["median_us"] * 1e6


def host_op_us(device: torch.device) -> float:
    """Return the host's time to issue one small torch op. Eager times grow with it."""
    x, calls = torch.ones(1, device=device), 100

    def batch() -> float:
        synchronize(device)
        return timeit.timeit(lambda: x + x, number=calls) / calls

    return summarise([batch() for _ in range(MIN_SAMPLES)])["median_us"]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _sample_count(seconds_each: float, seconds: float | None = None) -> int:
    return min(max(int((seconds or SECONDS) / seconds_each), MIN_SAMPLES), MAX_SAMPLES)


def summarise(seconds: Sequence[float]) -> Timing:
    low, median, high = (round(float(x) * 1e6, 2) for x in np.percentile(seconds, [10, 50, 90]))
    return Timing(median_us=median, p10_us=low, p90_us=high, samples=len(seconds))
