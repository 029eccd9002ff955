"""Read the main figures of a `bench` file."""

from typing import Any

from tokensieve.perf.harness.suite import OURS

Json = dict[str, Any]


def headlines(results: Json) -> dict[str, Json]:
    """Return each algorithm's main workload, if it was timed. That is the one its sweep scales."""
    return {
        algorithm: workload
        for algorithm, result in results["algorithms"].items()
        for workload in result["workloads"]
        if workload.get("scale") == 1 and workload["timings"]
    }


def median(workload: Json, contender: str, mode: str) -> float | None:
    time: float | None = workload["timings"].get(contender, {}).get(mode, {}).get("median_us")
    return time


def ratio(workload: Json, contender: str, mode: str) -> float | None:
    """Return a contender's median time divided by ours, if both were measured."""
    time, ours = median(workload, contender, mode), median(workload, OURS, mode)
    return time / ours if time and ours else None
