"""Format everything that a run of `check` or `bench` has found as Markdown tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from tokensieve._console import one_line
from tokensieve.perf.harness import floors, goals, results_file
from tokensieve.perf.harness.check import Outcome
from tokensieve.perf.harness.compare import Change
from tokensieve.perf.harness.suite import FLOOR

UNKNOWN = "not measured"

Json = dict[str, Any]


def render(results: Json) -> str:
    parts = []
    for algorithm, result in floors.without_faulty(goals.judged(results))["algorithms"].items():
        environment, workloads = (
            results_file.environment_of(results, algorithm),
            result["workloads"],
        )
        parts += [
            f"## {algorithm} on {environment['gpu'] or 'a CPU'}",
            f"{results_file.describe(environment)}. {machine_speed(result)} "
            f"The eager original is {result['original']}.",
            _times(workloads, on_gpu=environment["gpu"] is not None),
        ]
        if any(workload["goals"] for workload in workloads):
            parts.append(_goals(workloads))
        if profiled := [workload for workload in workloads if "profile" in workload]:
            bandwidth = None if "beaten_by" in result else result["copy_bandwidth"]
            parts += ["### Profile", _profiles(profiled, bandwidth)]
        if "static" in result:
            parts += _static(result["static"], workloads)
    return "\n\n".join(parts)


def outcomes(results: Sequence[Outcome]) -> str:
    rows = [(o.algorithm, o.case, o.status, o.detail.partition("\n")[0]) for o in results]
    counts = Counter(outcome.status for outcome in results)
    totals = f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped"
    return f"{table(['Algorithm', 'Case', 'Result', 'Detail'], rows)}\n\n{totals}"


def changes(results: Sequence[Change]) -> str:
    rows = [
        [
            change.algorithm,
            change.workload,
            change.mode,
            duration({"median_us": change.old_us}),
            "fails" if change.new_us is None else duration({"median_us": change.new_us}),
            "REGRESSED" if change.regressed else "ok",
        ]
        for change in results
    ]
    return table(["Algorithm", "Workload", "Mode", "Before", "Now", "Verdict"], rows)


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a Markdown table.

    Control characters are replaced and `|` is escaped, so that a cell's text cannot break the table
    or send commands to a terminal.
    """
    cells = [[one_line(str(cell)).replace("|", r"\|") for cell in row] for row in (headers, *rows)]
    return tabulate(cells[1:], cells[0], tablefmt="github", disable_numparse=True)


def machine_speed(result: Json) -> str:
    """Describe the memory bandwidth and the speed of the host that a run measured."""
    return _bandwidth(result) + _host(result)


def target(goal: Json) -> str:
    return f"≥ {round(goal['speedup'], 2):g}× {goal['rival']}"


def host_times(entry: Json) -> list[str]:
    """Return the cells for a compiled workload's host time, with a launch plan and without."""
    times = entry.get("host_us"), entry.get("unplanned_host_us")
    return [duration({"median_us": time}) if time else "" for time in times]


def _bandwidth(result: Json) -> str:
    measured = f"{result['copy_bandwidth'] / 1e9:,.1f} GB/s"
    if "beaten_by" not in result:
        return f"Bandwidth: {measured}."
    return (
        f"No floor is shown: the bandwidth of {measured} is a fault of the measurement, "
        f"since “{result['beaten_by']}” ran faster than it allows."
    )


def _host(result: Json) -> str:
    time = result.get("host_op_us")
    return f" One small torch op takes the host {time:,.1f} µs." if time else ""


def _profiles(workloads: list[Json], bandwidth: float | None) -> str:
    def time(us: float | None) -> str:
        return UNKNOWN if us is None else duration({"median_us": us})

    rows = []
    for workload in workloads:
        for kernel in workload["profile"]["kernels"]:
            moved, us = kernel["tensor_bytes"], kernel["device_us"]
            share = f"{moved / us * 1e6 / bandwidth:.0%}" if us and bandwidth else UNKNOWN
            name = f"`{kernel['kernel']}`"
            rows.append([workload["name"], name, kernel["launches"], time(us), size(moved), share])
        rows.append(
            [workload["name"], "the host", "", time(workload["profile"]["host_us"]), "", ""]
        )
    return table(["Workload", "Part", "Launches", "Time", "Tensors", "Share of bandwidth"], rows)


def _times(workloads: list[Json], on_gpu: bool) -> str:
    headers = ["Workload", "Contender", "Eager call (p10 to p90)", "Graph replay", "Peak memory"]
    rows = []
    for workload in workloads:
        for name, timings in workload["timings"].items():
            missing = "" if name == FLOOR else timings.get("error", UNKNOWN)
            eager = duration(timings.get("eager")) or missing
            graph = duration(timings.get("graph")) or (missing if "eager" in timings else "")
            peak = size(timings["peak_bytes"]) if "peak_bytes" in timings else ""
            rows.append([workload["name"], name, eager, graph, peak])
        if "error" in workload:
            rows.append([workload["name"], "", workload["error"].splitlines()[0], "", ""])
        elif on_gpu and not workload["timings"]:
            rows.append([workload["name"], "", UNKNOWN, UNKNOWN, ""])
    width = 5 if on_gpu else 3
    return table(headers[:width], [row[:width] for row in rows])


def _goals(workloads: list[Json]) -> str:
    rows = [
        [
            f"{goal['device']}, {goal['mode']}",
            workload["name"],
            target(goal),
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
        ["Workload", "Launches", "Must move", "Allocates", "Spills", "Host time", "With no plan"],
        [
            [
                entry["workload"],
                len(entry["launches"]) + len(entry["torch_ops"]),
                size(sizes[entry["workload"]]["floor_bytes"]),
                size(entry["allocated_bytes"]),
                sum(launch["spilled"] for launch in entry["launches"]),
                *host_times(entry),
            ]
            for entry in static["compiled"]
        ],
    )

    kernels: dict[str, list[object]] = {}
    for entry in sorted(static["compiled"], key=lambda e: -len(sizes[e["workload"]]["goals"])):
        for launch in entry["launches"]:
            kernels.setdefault(launch["kernel"], _launch(launch, entry["workload"]))
    headers = ["Grid", "Warps", "Registers", "Spills", "Shared memory", "Widest load"]
    yield table(["Kernel", "On", *headers], list(kernels.values()))

    yield "Bytes that each kernel asks for, counted in the interpreter:"
    rows = []
    for traffic in (static["traffic"], *static.get("more_traffic", ())):
        given = traffic.get("input_bytes") or sizes[traffic["workload"]]["input_bytes"]
        for launch in traffic["launches"]:
            totals = (size(sum(launch[access].values())) for access in ("read", "written"))
            rows.append([f"`{launch['kernel']}`", traffic["workload"], size(given), *totals])
    yield table(["Kernel", "On", "Input", "Reads", "Writes"], rows)


def _launch(launch: Json, workload: str) -> list[object]:
    return [
        f"`{launch['kernel']}`",
        workload,
        "×".join(map(str, launch["grid"])),
        *(launch[field] for field in ("warps", "registers", "spilled")),
        size(launch["shared_bytes"]),
        size(launch["widest_load"]) if "widest_load" in launch else "",
    ]


def duration(timing: Json | None) -> str:
    if timing is None:
        return ""
    scale, unit = (1e3, "ms") if timing["median_us"] >= 1e3 else (1, "µs")
    median = f"{timing['median_us'] / scale:,.1f} {unit}"
    if "p10_us" not in timing:
        return median
    return f"{median} ({timing['p10_us'] / scale:,.1f} to {timing['p90_us'] / scale:,.1f})"


def size(count: int) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count} B"
