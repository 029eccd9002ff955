"""Format everything that a run of `check` or `bench` has found as Markdown tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from tokensieve._console import one_line
from tokensieve.perf.harness import floors, goals, results_file
from tokensieve.perf.harness.check import Outcome
from tokensieve.perf.harness.compare import TIMES, Change
from tokensieve.perf.harness.suite import FLOOR, OURS, PLAIN, UNPRUNED
from tokensieve.perf.output import summary

UNKNOWN = "not measured"

Json = dict[str, Any]


def render(results: Json) -> str:
    parts = []
    for algorithm, result in floors.without_faulty(goals.judged(results))["algorithms"].items():
        environment, workloads = (
            results_file.environment_of(results, algorithm),
            result["workloads"],
        )
        if "copy_bandwidth" in result:
            original = result["original"] and f" The eager original is {result['original']}."
            parts += [
                f"## {algorithm} on {environment['gpu'] or 'a CPU'}",
                f"{results_file.describe(environment)}. {machine_speed(result)}{original or ''}",
                _times(workloads, on_gpu=environment["gpu"] is not None),
            ]
            if any(workload["goals"] for workload in workloads):
                parts.append(_goals(workloads))
        else:
            parts += [f"## {algorithm}", f"{results_file.describe(environment)}."]
        if profiled := [workload for workload in workloads if "profile" in workload]:
            bandwidth = None if "beaten_by" in result else result["copy_bandwidth"]
            parts += ["### Profile", _profiles(profiled, bandwidth)]
        if "static" in result:
            parts += _static(result["static"], workloads)
    if timed := requests(results):
        parts += ["## Whole requests", timed]
    return "\n\n".join(parts)


def requests(results: Json) -> str:
    """Return the times to the first token, or nothing if the results have no whole request."""
    found = [x for result in results["algorithms"].values() for x in result.get("requests", ())]

    def rival(request: Json, name: str) -> str:
        time = duration({"median_us": summary.median(request, name, "eager")})
        return f"{time} ({summary.ratio(request, name, 'eager'):.2f}×)"

    rows = [
        [
            *(each["name"], each["video"], duration(each["timings"][OURS]["eager"])),
            *(f"{each[share]:.0%}" for share in ("patches", "tokens")),
            *(rival(each, name) for name in (UNPRUNED, PLAIN)),
        ]
        for each in sorted(found, key=lambda each: each["name"])
    ]
    headers = ["Request", "Video", "First token (p10 to p90)", "Patches computed", "Tokens kept"]
    versions = " and ".join(sorted({each["transformers"] for each in found}))
    note = (
        f"These models of transformers {versions} have random weights, which change how far a "
        "change spreads. A trained model may compute another share of the patches."
    )
    return f"{table([*headers, 'Unpruned', 'Plain transformers'], rows)}\n\n{note}" if rows else ""


def outcomes(results: Sequence[Outcome]) -> str:
    rows = [(o.algorithm, o.case, o.status, o.detail.partition("\n")[0]) for o in results]
    counts = Counter(outcome.status for outcome in results)
    totals = f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped"
    return f"{table(['Algorithm', 'Case', 'Result', 'Detail'], rows)}\n\n{totals}"


def changes(results: Sequence[Change]) -> str:
    """Tabulate every time and each static figure that has changed, and count the verdicts."""
    verdicts = {True: "REGRESSED", None: "too noisy", False: "ok"}

    def shown(value: float | None, unit: str) -> str:
        if value is None:
            return "fails"
        if unit == "µs":
            return duration({"median_us": value})
        return f"{value:,} B" if unit == "bytes" else str(value)

    rows = [
        [*x[:3], shown(x.old, x.unit), shown(x.new, x.unit), verdicts[x.regressed]]
        for x in results
        if x.figure in TIMES or x.old != x.new
    ]
    counts = Counter(change.regressed for change in results)
    totals = f"{counts[False]} ok, {counts[True]} regressed, {counts[None]} too noisy"
    headers = ["Algorithm", "Workload", "Figure", "Before", "Now", "Verdict"]
    return f"{table(headers, rows)}\n\n{totals}" if rows else totals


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
    """Return a row for each contender, without the columns that no row fills."""
    headers = ["Workload", "Contender", "Eager call (p10 to p90)", "Eager ratio", "Graph replay"]
    headers += ["Graph ratio", "GB/s", "TFLOP/s", "Peak memory"]
    rows = []
    for workload in workloads:
        rows += [_timed(workload, name, on_gpu) for name in workload["timings"]]
        if "error" in workload or (on_gpu and not workload["timings"]):
            reason = workload.get("error", UNKNOWN).splitlines()[0]
            rows.append([workload["name"], "", reason, *[""] * (len(headers) - 3)])
    if not rows:
        return "No workload is timed without a GPU."
    filled = [i for i in range(len(headers)) if any(row[i] for row in rows)]
    return table([headers[i] for i in filled], [[row[i] for i in filled] for row in rows])


def _timed(workload: Json, name: str, on_gpu: bool) -> list[str]:
    """A ratio is the contender's time over ours. Rates go by the graph's time, if there is one."""
    timings = workload["timings"][name]
    missing = "" if name == FLOOR else timings.get("error", UNKNOWN)
    eager = duration(timings.get("eager")) or missing
    graph = duration(timings.get("graph")) or (missing if on_gpu and "eager" in timings else "")
    ratios = {mode: summary.ratio(workload, name, mode) for mode in TIMES if name != OURS}
    to_eager, to_graph = (f"{x:,.2f}×" if (x := ratios.get(mode)) else "" for mode in TIMES)
    us = summary.median(workload, name, "graph") or summary.median(workload, name, "eager")
    moved, flops = workload.get("floor_bytes"), name != FLOOR and workload.get("flops")
    return [
        *(workload["name"], name, eager, to_eager, graph, to_graph),
        f"{moved / us / 1e3:,.1f}" if moved and us else "",
        f"{flops / us / 1e6:,.3f}" if flops and us else "",
        size(timings["peak_bytes"]) if "peak_bytes" in timings else "",
    ]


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
    is_timed = any(entry.get("host_us") for entry in static["compiled"])
    yield table(
        ["Workload", "Launches", "Must move", "Allocates", "Spills"]
        + ["Host time", "With no plan"] * is_timed,
        [
            [
                entry["workload"],
                len(entry["launches"]) + len(entry["torch_ops"]),
                size(sizes[entry["workload"]]["floor_bytes"]),
                size(entry["allocated_bytes"]),
                sum(launch["spilled"] for launch in entry["launches"]),
                *host_times(entry) * is_timed,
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
    # Older files have "more_traffic", which holds only some of a small workload's launches.
    small = static.get("small_traffic") or static.get("more_traffic") or ()
    for traffic in (static["traffic"], *small):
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
