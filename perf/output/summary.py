"""The headline of a GPU's results: one production workload for each algorithm."""

from typing import Any

from tokensieve.perf.harness import results_file
from tokensieve.perf.harness.suite import COMPILED, ORIGINAL, OURS
from tokensieve.perf.output import report

Json = dict[str, Any]

CONTENDERS = (OURS, ORIGINAL, COMPILED)
MODES = {"graph": "On the device", "eager": "As an eager call"}


def headlines(results: Json) -> dict[str, Json]:
    """By algorithm, the workload that its sweep scales, if it was timed."""
    return {
        algorithm: workload
        for algorithm, result in results["algorithms"].items()
        for workload in result["workloads"]
        if workload.get("scale") == 1 and workload["timings"]
    }


def median(workload: Json, contender: str, mode: str) -> float | None:
    time: float | None = workload["timings"].get(contender, {}).get(mode, {}).get("median_us")
    return time


def render(results: Json) -> str:
    rows = [
        [f"`{algorithm}`, {workload['name']}" if mode == "graph" else "", title.lower()]
        + [_cell(workload, contender, mode) for contender in CONTENDERS]
        for algorithm, workload in headlines(results).items()
        for mode, title in MODES.items()
    ]
    table = report.table(["Workload", "Time", "tokensieve", "Original", "`torch.compile`"], rows)
    where = results_file.provenance(results)
    return f"{table}\n\n*Medians on one {where}. In brackets, that time over ours.*"


def _cell(workload: Json, contender: str, mode: str) -> str:
    time, ours = median(workload, contender, mode), median(workload, OURS, mode)
    if time is None:
        return report.UNKNOWN
    text = report.duration({"median_us": time})
    if contender == OURS:
        return f"**{text}**"
    return f"{text} ({time / ours:,.1f}×)" if ours else text
