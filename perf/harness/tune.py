"""Tune an algorithm's kernels on its workloads."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator

import torch

from tokensieve.autotune import TUNABLES, Gpu, store, tuner
from tokensieve.autotune._lookup import THEN
from tokensieve.perf.harness import suite
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import Suite, Workload

SECONDS_PER_CANDIDATE = 0.1


def workloads(definition: Suite) -> list[Workload]:
    """Return the workloads to tune on, most important first, since the first decides a config."""
    timed = (workload for workload in definition.workloads if workload.captures)
    return sorted(timed, key=lambda workload: (-len(workload.goals), -workload.input_bytes))


def run(
    definition: Suite,
    workload: Workload,
    meter: Meter,
    report: Callable[[str, Exception], None],
    deadline: float = math.inf,
) -> Iterator[store.Entry]:
    """Tune by the device time under graph replay, since no config changes the host's time.

    `report` is told of each candidate that fails, unless the GPU merely lacks room for it, or it
    is several moves from the default and cannot even be launched.
    """
    from triton import CompilationError, OutOfResources

    arguments = workload.make(meter.device)
    inputs = meter.rotation(arguments, workload.input_bytes)
    op = functools.partial(definition.op, backend=meter.backend)

    def verify() -> None:
        if workload.reset:
            workload.reset(*arguments)
        definition.verify(*arguments, backend=meter.backend)

    def measure() -> float:
        return meter.graph(op, inputs, workload.reset, SECONDS_PER_CANDIDATE)["median_us"]

    def rejected(candidate: str, error: Exception) -> None:
        too_far = THEN in candidate and isinstance(error, CompilationError | ZeroDivisionError)
        if not (too_far or isinstance(error, OutOfResources)):
            report(f"{candidate}: {type(error).__name__}: {error}", error)

    return tuner.tune(lambda: op(*arguments), verify, measure, rejected, deadline, workload.name)


def is_current(entry: store.Entry) -> bool:
    """Return whether a cached entry is for this Triton, and for its kernel as it is now."""
    algorithm = entry.place.kernel.partition(".")[0]
    if algorithm in suite.algorithms():
        importlib.import_module(f"tokensieve.kernels.{algorithm}")  # That makes its kernels known.
    kernel, triton = TUNABLES.get(entry.place.kernel), importlib.import_module("triton").__version__
    return kernel is not None and (entry.place.triton, entry.place.source) == (
        triton,
        kernel.source(),
    )


def gpu_of(device: torch.device) -> Gpu | None:
    """Return the `Gpu` that keys lookups on `device`, or None if no kernel can run there."""
    from tokensieve.kernels import _device

    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    try:
        with _device.enter(device) as gpu:
            return gpu
    except ValueError:
        return None


def state(entry: store.Entry, gpu: Gpu | None) -> str:
    """Return "current" if a lookup on `gpu` gives this cached entry, or else why it does not."""
    place = entry.place
    if not is_current(entry):
        is_known = place.kernel in TUNABLES or place.kernel.partition(".")[0] in suite.algorithms()
        return "outdated" if is_known else "of another package"
    if gpu is None or gpu.name != place.gpu:
        return "for another GPU"
    if store.find(place) != entry:  # Its file is named for another key.
        return "rejected"
    if not TUNABLES[place.kernel].allows((gpu, getattr(torch, place.dtype), *place.sizes), entry):
        return "rejected"
    return "ignored" if store.is_ignored() else "current"


def describe(entry: store.Entry) -> list[str]:
    """Return an entry's row in a table with `HEADERS`."""
    place, times = entry.place, f"{entry.default_us:,.1f} → {entry.tuned_us:,.1f} µs"
    sizes = "×".join(map(str, place.sizes))
    return [place.gpu, place.kernel, place.dtype, sizes, entry.variant, times]


HEADERS = ["GPU", "Kernel", "dtype", "Size buckets", "Config", "The op's time"]
