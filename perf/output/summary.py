"""Read the main figures of a `bench` file."""

from typing import Any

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
