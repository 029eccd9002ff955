"""Markdown tables from bench results, for the terminal and for the docs.

`python -m tokensieve.perf.report PAGE RESULTS...` rewrites PAGE from `MARKER` on.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tokensieve.perf import results_file

MARKER = "<!-- `make docs` generates the rest of this page from perf/results. -->"
UNKNOWN = "not measured"

Json = dict[str, Any]


def render(results: Json) -> str:
    environment = results["environment"]
    parts = []
    for algorithm, result in results["algorithms"].items():
        parts += [
            f"## {algorithm} on {environment['gpu'] or 'a CPU'}",
            f"{results_file.describe(environment)}. "
            f"Copy bandwidth: {result['copy_bandwidth'] / 1e9:,.1f} GB/s. "
            f"The eager original is {result['original']}.",
            _times(result["workloads"], on_gpu=environment["gpu"] is not None),
            _goals(result["workloads"]),
        ]
        if "static" in result:
            parts += _static(result["static"], result["workloads"])
    return "\n\n".join(parts)


def updated_page(page: str, files: Sequence[Path]) -> str:
    sections = [render(json.loads(file.read_text("utf-8"))) for file in sorted(files)]
    return "\n\n".join([page[: page.index(MARKER)] + MARKER, *sections]) + "\n"


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _times(workloads: list[Json], on_gpu: bool) -> str:
    headers = ["Workload", "Contender", "Eager call (p10 to p90)", "Graph replay", "Peak memory"]
    rows = [
        [
            workload["name"],
            name,
            timings.get("error") or _time(timings.get("eager")),
            _time(timings.get("graph")),
            _size(timings["peak_bytes"]) if "peak_bytes" in timings else "",
        ]
        for workload in workloads
        for name, timings in workload["timings"].items()
    ]
    width = 5 if on_gpu else 3
    return table(headers[:width], [row[:width] for row in rows])


def _goals(workloads: list[Json]) -> str:
    rows = [
        [
            f"{goal['device']}, {goal['mode']}",
            workload["name"],
            f"≥ {goal['speedup']:.2g}× {goal['rival']}",
            "" if goal["measured"] is None else f"{goal['measured']:.2f}×",
            goal["verdict"],
        ]
        for workload in workloads
        for goal in workload["goals"]
    ]
    return table(["Where", "Workload", "Target speed", "Measured", "Verdict"], rows)


def _static(static: Json, workloads: list[Json]) -> Iterator[str]:
    sizes = {workload["name"]: workload for workload in workloads}
    yield f"### Compiled for {static['target']}, not run"
    yield table(
        ["Workload", "Launches", "Must move", "Allocates", "Most registers", "Spills", "GPU time"],
        [
            [
                entry["workload"],
                len(entry["launches"]) + len(entry["torch_ops"]),
                _size(sizes[entry["workload"]]["floor_bytes"]),
                _size(entry["allocated_bytes"]),
                max(launch["registers"] for launch in entry["launches"]),
                sum(launch["spilled"] for launch in entry["launches"]),
                UNKNOWN,
            ]
            for entry in static["compiled"]
        ],
    )

    entry = max(static["compiled"], key=lambda entry: len(sizes[entry["workload"]]["goals"]))
    yield f"The launches of {entry['workload']}:"
    yield table(
        ["Kernel", "Grid", "Warps", "Registers", "Spills", "Shared memory"],
        [
            [
                f"`{launch['kernel']}`",
                "×".join(map(str, launch["grid"])),
                *(launch[field] for field in ("warps", "registers", "spilled")),
                _size(launch["shared_bytes"]),
            ]
            for launch in entry["launches"]
        ],
    )

    traffic = static["traffic"]
    yield (
        f"Bytes that the launches of {traffic['workload']} ask for, counted in the interpreter. "
        f"The input is {_size(sizes[traffic['workload']]['input_bytes'])}."
    )
    rows = []
    for launch in traffic["launches"]:
        most = max(launch["read"], key=launch["read"].get)
        totals = (_size(sum(launch[access].values())) for access in ("read", "written"))
        rows.append([f"`{launch['kernel']}`", *totals, f"`{most}`, {_size(launch['read'][most])}"])
    yield table(["Kernel", "Reads", "Writes", "Largest read"], rows)


def _time(timing: Json | None) -> str:
    if timing is None:
        return ""
    scale, unit = (1e3, "ms") if timing["median_us"] >= 1e3 else (1, "µs")
    median = f"{timing['median_us'] / scale:,.1f} {unit}"
    if "p10_us" not in timing:
        return median
    return f"{median} ({timing['p10_us'] / scale:,.1f} to {timing['p90_us'] / scale:,.1f})"


def _size(size: int) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} B"


if __name__ == "__main__":
    target, *sources = map(Path, sys.argv[1:])
    target.write_text(updated_page(target.read_text("utf-8"), sources), "utf-8")
