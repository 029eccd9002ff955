"""Find how a call's time is divided among its kernels on the device and its work on the host."""

import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from tokensieve import _torch
from tokensieve.perf.harness import static, timing, tune
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import Suite, Workload
from tokensieve.testing.targets import TARGETS

Json = dict[str, Any]

CALLS = 20
_SPAN = "tokensieve workload"
"""It stands for a workload's name, since the profiler's export alters characters such as ×."""


def run(definition: Suite, workload: Workload, meter: Meter) -> tuple[Json, list[Json]]:
    """Return the profile of our op and the events of its trace. Without a GPU it has no times."""
    inputs = meter.rotation(workload.make(meter.device), workload.input_bytes)

    def host_seconds(turn: int) -> float:
        arguments = inputs[turn % len(inputs)]
        if workload.reset:
            workload.reset(*arguments)
        timing.synchronize(meter.device)
        start = time.perf_counter()
        definition.op(*arguments)
        return time.perf_counter() - start

    host_us = statistics.median(map(host_seconds, range(CALLS))) * 1e6
    with torch.profiler.profile() as profiler, torch.profiler.record_function(_SPAN):
        for turn in range(CALLS):
            host_seconds(turn)
        timing.synchronize(meter.device)
    events = [
        event | {"name": workload.name} if event.get("name") == _SPAN else event
        for event in _trace_events(profiler)
    ]

    launches = _launches(lambda: definition.op(*inputs[0], backend="triton"), meter.device)
    host = round(host_us, 2) if meter.on_gpu else None
    return {"host_us": host, "kernels": kernels(launches, events)}, events


def kernels(launches: list[tuple[str, int]], events: Iterable[Json]) -> list[Json]:
    """Return each kernel's launches in one call, their tensors' bytes, and their total time."""
    counts, sizes = Counter(name for name, _ in launches), Counter[str]()
    for name, size in launches:
        sizes[name] += size
    times: dict[str, list[float]] = {name: [] for name in counts}
    for event in events:
        if event.get("cat") == "kernel" and event["name"] in times:
            times[event["name"]].append(event["dur"])
    return [
        {
            "kernel": name,
            "launches": count,
            "tensor_bytes": sizes[name],
            "device_us": round(statistics.mean(times[name]) * count, 2) if times[name] else None,
        }
        for name, count in counts.items()
    ]


def encode(events: list[Json]) -> bytes:
    """Return the events in Chrome's trace format, which Perfetto opens."""
    return json.dumps({"traceEvents": events}).encode()


def _trace_events(profiler: torch.profiler.profile) -> list[Json]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return list(json.loads(path.read_bytes())["traceEvents"])


def _launches(call: Callable[[], object], device: torch.device) -> list[tuple[str, int]]:
    """Return each launch's kernel and the bytes of its distinct tensors, without running any."""
    import triton

    from tokensieve.testing._patching import Patches
    from tokensieve.testing.recorder import without_launches

    gpu = (device.type == "cuda" and tune.gpu_of(device)) or TARGETS[static.TARGET].gpu
    found = []

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            tensors = _torch.tensors_in((args, kwargs))
            sizes = {x.data_ptr(): min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors}
            found.append((kernel.fn.__name__, sum(sizes.values())))

        return launch

    with without_launches(gpu), Patches() as patches:
        patches.replace(triton.KernelInterface, "__getitem__", launcher)
        call()
    return found
