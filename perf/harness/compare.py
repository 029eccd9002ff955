"""Compare two results of `bench`: our times, and the static figures, which need no GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokensieve.perf.harness import results_file
from tokensieve.perf.harness.occupancy import resident_warps
from tokensieve.perf.harness.suite import OURS

Json = dict[str, Any]

GPU_MARGIN, CPU_MARGIN = 1.05, 1.3
"""Two runs differ by more than the samples within one do. On a CPU they differ by far more."""
BYTES_MARGIN = 1.01
"""One more counter or flag is no regression."""

TIMES = ("eager", "graph")
Unit = Literal["µs", "bytes", "count"]


class Change(NamedTuple):
    algorithm: str
    workload: str
    figure: str
    """One of `TIMES`, or the name of a static figure."""
    unit: Unit
    old: float
    new: float | None
    """It is None if the workload now fails."""
    regressed: bool | None
    """It is None if the times are too noisy to tell."""


@dataclass
class Figures:
    """What a run found, by algorithm and workload."""

    times: dict[tuple[str, str], Json]
    compiled: dict[tuple[str, str], Json]
    moved: dict[tuple[str, str], int]


def figures(results: Json) -> Figures:
    found = Figures({}, {}, {})
    for algorithm, result in results["algorithms"].items():
        for workload in result["workloads"]:
            ours = workload["timings"].get(OURS, {})
            if times := {mode: _spread(ours[mode]) for mode in TIMES if mode in ours}:
                found.times[algorithm, workload["name"]] = times
        static = result.get("static") or {}
        for entry in static.get("compiled", ()):
            found.compiled[algorithm, entry["workload"]] = entry
        for entry in filter(None, [static.get("traffic"), *static.get("small_traffic", ())]):
            accesses = [each[kind] for each in entry["launches"] for kind in ("read", "written")]
            found.moved[algorithm, entry["workload"]] = sum(sum(x.values()) for x in accesses)
    return found


def changes(old: Json, new: Json) -> Iterator[Change]:
    """Yield a verdict on each figure that both runs have."""
    before, now = figures(old), figures(new)
    margin = GPU_MARGIN if new["environment"]["gpu"] else CPU_MARGIN
    failed = _failed(new)
    for place, modes in before.times.items():
        for mode, was in modes.items():
            if time := now.times.get(place, {}).get(mode):
                verdict = _is_slower(was, time, margin)
                yield Change(*place, mode, "µs", was["median_us"], time["median_us"], verdict)
            elif place in failed:
                yield Change(*place, mode, "µs", was["median_us"], None, True)
    for place, entry in now.compiled.items():
        if place in before.compiled:
            yield from _compiled_changes(place, before.compiled[place], entry)
    for place, moved in now.moved.items():
        if (was_moved := before.moved.get(place)) is not None:
            grew = moved > was_moved * BYTES_MARGIN
            yield Change(*place, "bytes moved", "bytes", was_moved, moved, grew)


def unmatched(old: Json, new: Json) -> list[tuple[str, ...]]:
    """Return the algorithm, the name and "before" or "now" of each workload that one run lacks.

    This leaves out algorithms that were not run now, workloads that now fail, and any kind of
    figure of which one run has none at all.
    """
    found: dict[tuple[str, ...], None] = {}
    failed, kinds = _failed(new), (vars(figures(each)).values() for each in (old, new))
    for before, now in zip(*kinds, strict=True):
        if before and now:
            gone = (x for x in before if x[0] in new["algorithms"] and x not in failed)
            found |= {(*x, "before"): None for x in gone if x not in now}
            found |= {(*x, "now"): None for x in now if x not in before}
    return list(found)


def machine(environment: Json) -> str:
    """Describe the machine. Two runs' times can be compared only if this is equal."""
    return str(environment["gpu"] or f"no GPU ({results_file.describe_cpu(environment)})")


def _failed(results: Json) -> set[tuple[str, str]]:
    return {
        (algorithm, workload["name"])
        for algorithm, result in results["algorithms"].items()
        for workload in result["workloads"]
        if "error" in workload
    }


def _spread(timing: Json) -> Json:
    """Refuse NaN and infinity, against which no time would ever count as a regression."""
    times = {name: float(timing[name]) for name in ("p10_us", "median_us", "p90_us")}
    for time in times.values():
        if not math.isfinite(time):
            raise ValueError(f"a time is {time}")
    return times


def _is_slower(old: Json, new: Json, margin: float) -> bool | None:
    """Return None if the times have grown beyond the margin, but their ranges still overlap.

    The 10th percentile counts beside the median, since noise may have raised the old median.
    """
    if new["p10_us"] > old["p90_us"] * margin:
        return True
    return None if any(new[x] > old[x] * margin for x in ("p10_us", "median_us")) else False


def _compiled_changes(place: tuple[str, str], old: Json, new: Json) -> Iterator[Change]:
    was, now = (len(each["launches"]) + len(each.get("torch_ops", ())) for each in (old, new))
    yield Change(*place, "launches", "count", was, now, now > was)
    for kernel in dict.fromkeys(launch["kernel"] for launch in new["launches"]):
        before, after = (
            [x for x in each["launches"] if x["kernel"] == kernel] for each in (old, new)
        )
        was, now = (max((x["spilled"] for x in each), default=0) for each in (before, after))
        yield Change(*place, f"spills of {kernel}", "bytes", was, now, now > was)
        for first, second in dict.fromkeys(zip(*map(_resources, (before, after)), strict=False)):
            lowered = resident_warps(*second) < resident_warps(first[0], *second[1:])
            yield Change(*place, f"registers of {kernel}", "count", first[0], second[0], lowered)


def _resources(launches: list[Json]) -> list[tuple[int, int, int]]:
    return [(x["registers"], x.get("warps", 4), x.get("shared_bytes", 0)) for x in launches]
