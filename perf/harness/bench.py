"""Benchmark one algorithm against its rivals, and judge its goals. Results are plain JSON data."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tokensieve.perf.harness import goals, static, suite
from tokensieve.perf.harness.meter import Call, Meter
from tokensieve.perf.harness.suite import (
    COMPILED,
    FLOOR,
    ORIGINAL,
    OURS,
    REFERENCE,
    Suite,
    Workload,
)

Json = dict[str, Any]


def run(algorithm: str, device: torch.device, progress: Callable[[str], None]) -> Json:
    """Time the `auto` backend. Without a GPU, add what compiling and interpreting can tell."""
    definition, meter, workloads = suite.load(algorithm), Meter(device), []
    for workload in definition.with_sweep():
        if not (meter.on_gpu or workload.on_cpu):
            workloads.append(entry(workload, {}, meter.gpu))
            continue
        progress(f"{algorithm}: checking and timing {workload.name}")
        try:
            workloads.append(measure(definition, workload, meter))
        except torch.OutOfMemoryError as error:  # The largest need most of an 80 GB card.
            workloads.append({**entry(workload, {}, meter.gpu), "error": one_line(error)})

    result = {**heading(definition, meter), "workloads": workloads}
    if not meter.on_gpu and importlib.util.find_spec("triton"):
        progress(f"{algorithm}: compiling for {static.TARGET} and counting bytes")
        result["static"] = static.facts(algorithm)
    return result


def heading(definition: Suite, meter: Meter) -> Json:
    return {"original": definition.original()[0], "copy_bandwidth": round(meter.bandwidth)}


def entry(workload: Workload, timings: Json, gpu: str | None) -> Json:
    return {
        "name": workload.name,
        "scale": workload.scale,
        "input_bytes": workload.input_bytes,
        "floor_bytes": workload.floor_bytes,
        "timings": timings,
        "goals": [goals.judge(vars(goal), timings, gpu) for goal in workload.goals],
    }


def contender_names(workload: Workload, meter: Meter) -> list[str]:
    """On a CPU the reference is our own path."""
    if not (meter.on_gpu and workload.captures):
        return [OURS, ORIGINAL]
    return [OURS, ORIGINAL, REFERENCE, *([] if workload.long_loop else [COMPILED])]


def contender(name: str, definition: Suite, meter: Meter) -> Call:
    if name == ORIGINAL:
        return definition.original()[1]
    if name == OURS:
        plain = meter.backend == "auto"
        return definition.op if plain else functools.partial(definition.op, backend=meter.backend)
    return meter.compiled(definition.reference) if name == COMPILED else definition.reference


def measure(definition: Suite, workload: Workload, meter: Meter) -> Json:
    """Check parity. Then, by contender: a timing for each mode, and peak memory on a GPU."""
    floor = {"median_us": round(workload.floor_bytes / meter.bandwidth * 1e6, 2)}
    arguments = workload.make(meter.device)
    definition.verify(*arguments, backend=meter.backend)
    inputs = meter.rotation(arguments, workload.input_bytes)
    calls = {name: contender(name, definition, meter) for name in contender_names(workload, meter)}

    results: Json = {name: {} for name in calls}

    @contextmanager
    def attempt(name: str) -> Iterator[None]:
        """A rival that cannot go on costs only the rest of its own row."""
        try:
            yield
        except Exception as error:
            if name == OURS:
                raise
            results[name]["error"] = one_line(error)
            del calls[name]

    for name, call in list(calls.items()):
        with attempt(name):
            call(*arguments)
            if meter.on_gpu:
                if workload.reset:
                    workload.reset(*arguments)
                results[name]["peak_bytes"] = meter.peak_bytes(call, arguments)
    eager = {n: call for n, call in calls.items() if not (n == REFERENCE and workload.long_loop)}
    for name, wall in meter.eager(eager, inputs, workload.reset).items():
        results[name]["eager"] = wall
    for name, call in list(calls.items()):  # Last, as a capture that fails can spoil what follows.
        if meter.on_gpu and definition.can_capture(workload, name):
            with attempt(name):
                results[name]["graph"] = meter.graph(call, inputs, workload.reset)
    results[FLOOR] = {"graph" if meter.on_gpu else "eager": floor}
    return entry(workload, results, meter.gpu)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
