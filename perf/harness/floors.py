"""Leave out a floor that our op or a rival has beaten.

A workload's floor is the time that its bytes need at the measured bandwidth. Nothing can be faster,
so a time below the floor shows that the bandwidth was measured too low.
"""

from typing import Any

from tokensieve.perf.harness.suite import FLOOR

Json = dict[str, Any]


def without_faulty(results: Json) -> Json:
    """Remove the floors of a bandwidth that is beaten, and name the workload in `"beaten_by"`."""
    algorithms = results["algorithms"]
    beaten = {
        result["copy_bandwidth"]: workload["name"]
        for result in algorithms.values()
        for workload in result["workloads"]
        if _beats_the_floor(workload["timings"])
    }

    def cleaned(result: Json) -> Json:
        if result.get("copy_bandwidth") not in beaten:
            return result
        workloads = list(map(_without_floor, result["workloads"]))
        return {**result, "workloads": workloads, "beaten_by": beaten[result["copy_bandwidth"]]}

    return {**results, "algorithms": {name: cleaned(each) for name, each in algorithms.items()}}


def _beats_the_floor(timings: Json) -> bool:
    medians = [
        (name == FLOOR, modes[mode]["median_us"])
        for name, modes in timings.items()
        for mode in ("eager", "graph")
        if mode in modes
    ]
    floor = max((time for is_floor, time in medians if is_floor), default=0)
    return any(time < floor for _, time in medians)


def _without_floor(workload: Json) -> Json:
    unjudged = {"measured": None, "verdict": "not measured"}
    return {
        **workload,
        "timings": {name: each for name, each in workload["timings"].items() if name != FLOOR},
        "goals": [
            goal | unjudged if goal["rival"] == FLOOR else goal for goal in workload["goals"]
        ],
    }
