"""Benchmark one algorithm against its rivals, and judge its goals. Results are plain JSON data."""

import functools
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tokensieve.perf.harness import goals, profile, static, suite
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


def run(
    algorithm: str,
    meter: Meter,
    progress: Callable[[str], None],
    workloads: Sequence[Workload] | None = None,
    without: Collection[str] = (),
    trace: list[Json] | None = None,
) -> Json:
    """Time the `auto` backend.

    Args:
        workloads: By default the suite's. Without a GPU, what compiling and interpreting can tell
            of those is added.
        without: Rivals to leave out.
        trace: If given, each workload is also profiled, and its events are added here.
    """
    definition, entries = suite.load(algorithm), []
    for workload in workloads or definition.with_sweep():
        if not (meter.on_gpu or workload.on_cpu):
            entries.append(entry(workload, meter.gpu))
            continue
        progress(f"{algorithm}: checking and timing {workload.name}")
        names = [x for x in contender_names(definition, workload, meter.on_gpu) if x not in without]
        try:
            bandwidth = meter.bandwidth  # First, as a rival's failure can spoil what follows.
            timings = measure(definition, workload, meter, names)
            result = entry(workload, meter.gpu, timings, bandwidth)
            if trace is not None:
                result["profile"], events = profile.run(definition, workload, meter)
                trace += events
        except torch.OutOfMemoryError as error:  # The largest need most of an 80 GB card.
            result = {**entry(workload, meter.gpu), "error": one_line(error)}
        entries.append(result)

    result = {**heading(definition, meter), "workloads": entries}
    if not (workloads or meter.on_gpu) and importlib.util.find_spec("triton"):
        (result["static"],) = static.facts([algorithm], progress, timed=True)
    return result


def without_times(algorithms: Sequence[str], progress: Callable[[str], None]) -> Json:
    """Return each algorithm's result with only its static figures, which need no GPU."""
    return {
        algorithm: {
            "workloads": [entry(workload, None) for workload in suite.load(algorithm).workloads],
            "static": facts,
        }
        for algorithm, facts in zip(algorithms, static.facts(algorithms, progress), strict=True)
    }


def heading(definition: Suite, meter: Meter) -> Json:
    return {
        "original": definition.original and definition.original()[0],
        "copy_bandwidth": round(meter.bandwidth),
        "host_op_us": meter.host_op_us,
    }


def entry(
    workload: Workload, gpu: str | None, timings: Json | None = None, bandwidth: float = 0
) -> Json:
    """Return a workload's entry in a results file. With a bandwidth, it includes the floor."""
    timings = dict(timings or {})
    if timings and bandwidth:
        floor = {"median_us": round(workload.floor_bytes / bandwidth * 1e6, 2)}
        timings[FLOOR] = {"graph" if gpu else "eager": floor}
    return {
        "name": workload.name,
        "scale": workload.scale,
        **({"curve": workload.curve} if workload.curve else {}),
        "input_bytes": workload.input_bytes,
        "floor_bytes": workload.floor_bytes,
        "flops": workload.flops,
        "timings": timings,
        "goals": [goals.judge(vars(goal), timings, gpu) for goal in workload.goals],
    }


def contender_names(definition: Suite, workload: Workload, on_gpu: bool) -> list[str]:
    """Return what to time. On a CPU, that is only our op and the suite's rivals."""
    names = [OURS, *definition.rival_names()]
    if on_gpu and workload.captures:
        names += [REFERENCE] if workload.long_loop else [REFERENCE, COMPILED]
    return names


def is_timed_eagerly(workload: Workload, name: str) -> bool:
    return not (name == REFERENCE and workload.long_loop)


def contender(name: str, definition: Suite, meter: Meter) -> Call:
    if name in definition.rivals:
        return definition.rivals[name]
    if name == ORIGINAL and definition.original:
        return definition.original()[1]
    if name == OURS:
        plain = meter.backend == "auto"
        return definition.op if plain else functools.partial(definition.op, backend=meter.backend)
    return meter.compiled(definition.reference) if name == COMPILED else definition.reference


def measure(definition: Suite, workload: Workload, meter: Meter, names: Sequence[str]) -> Json:
    """Check our result, and then return each contender's times, and its peak memory on a GPU.

    The eager calls of the suite's rivals always take turns with ours, as goals compare them.
    """
    arguments = workload.make(meter.device)
    if OURS in names:
        definition.verify(*arguments, backend=meter.backend)
    inputs = meter.rotation(arguments, workload.input_bytes)
    calls = {name: contender(name, definition, meter) for name in names}

    results: Json = {name: {} for name in calls}

    @contextmanager
    def attempt(name: str) -> Iterator[None]:
        """Record a rival's error and drop that rival. An error of our own op is raised."""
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
    turns = {name: call for name, call in calls.items() if is_timed_eagerly(workload, name)}
    if OURS not in turns and set(turns) & set(definition.rival_names()):
        turns[OURS] = contender(OURS, definition, meter)
    for name, wall in (meter.eager(turns, inputs, workload.reset) if turns else {}).items():
        results.setdefault(name, {})["eager"] = wall
    for name, call in list(calls.items()):  # Last, as a capture that fails can spoil what follows.
        if meter.on_gpu and definition.can_capture(workload, name):
            with attempt(name):
                results[name]["graph"] = meter.graph(call, inputs, workload.reset)
    return results


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
