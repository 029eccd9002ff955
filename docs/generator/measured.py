"""The tables of the performance page, which show only what was measured.

`report` prints everything that one run of `bench` knows. This module condenses all the published
runs for a reader of the docs, and lists once, at the end, what none of them has measured.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from docs.generator import headline
from tokensieve.perf.harness import floors, goals, results_file, suite
from tokensieve.perf.harness.suite import COMPILED, FLOOR, ORIGINAL, OURS, REFERENCE
from tokensieve.perf.output import report

Json = dict[str, Any]

COLUMNS = {
    OURS: "tokensieve (p10 to p90)",
    ORIGINAL: "Original",
    REFERENCE: "Reference",
    COMPILED: "`torch.compile`",
    FLOOR: "Floor",
}
QUANTITIES = {"graph": "device time", "eager": "eager call", "peak_bytes": "peak memory"}


def render(results: Json, plot: str | None = None) -> str:
    """Return one machine's section. `plot` is the file name of its picture, if it has one."""
    algorithms, gpu = _judged(results), results["environment"]["gpu"]
    runs = {
        name: f"{results_file.describe(results_file.environment_of(results, name))}. "
        f"{report.machine_speed(result)}"
        for name, result in algorithms.items()
    }
    ((main_run, _),) = Counter(runs.values()).most_common(1)
    parts = [f"## On {f'one {gpu}' if gpu else 'a CPU'}", f"These times come from {main_run}"]
    if plot:
        parts.append(f"![Each algorithm's time against the size of its input]({plot})")
    for name, result in algorithms.items():
        other_run = "" if runs[name] == main_run else f" These times come from {runs[name]}"
        parts += [f"### {name}", f"The original is {result['original']}.{other_run}"]
        parts += [_times(result["workloads"], on_gpu=bool(gpu)), *_errors(result["workloads"])]
    if requests := report.requests(results):
        parts += ["### Whole requests", requests]
    return "\n\n".join([*parts, *_host_times(algorithms)])


def missing(published: Sequence[Json]) -> str:
    """Return the section that lists the algorithms and the targets that no run has measured."""
    on_a_gpu = {
        name for each in published if each["environment"]["gpu"] for name in each["algorithms"]
    }
    targets = [target for results in published for target in _targets(_judged(results))]
    judged = {row for row, goal in targets if goal["measured"] is not None}
    parts = [
        "## Not measured",
        "A workload that is not in a machine's tables was not timed on that machine.",
    ]
    if untimed := sorted(set(suite.algorithms()) - on_a_gpu):
        parts[-1] += f" No GPU has timed {', '.join(f'`{name}`' for name in untimed)} at all."
    if rows := sorted({row for row, _ in targets} - judged):
        parts += [
            "These targets have no verdict, because a time or a floor that they need is missing:",
            report.table(["Algorithm", "Workload", "Target"], rows),
        ]
    return "\n\n".join(parts)


def _judged(results: Json) -> Json:
    return dict(floors.without_faulty(goals.judged(results))["algorithms"])


def _times(workloads: list[Json], on_gpu: bool) -> str:
    """Return a table with a column for each contender that was timed on any of the workloads."""
    names = [name for name in COLUMNS if any(name in each["timings"] for each in workloads)]
    rows = []
    for workload in workloads:
        label = workload["name"]
        for quantity, title in QUANTITIES.items():
            cells = [_cell(workload, name, quantity) for name in names]
            if any(cells):
                rows.append([label, *[title] * on_gpu, *cells, _verdicts(workload, quantity)])
                label = ""
    headers = ["Workload", *["Quantity"] * on_gpu, *(COLUMNS[name] for name in names), "Target"]
    end = None if any(row[-1] for row in rows) else -1
    return report.table(headers[:end], [row[:end] for row in rows])


def _cell(workload: Json, contender: str, quantity: str) -> str:
    value = workload["timings"].get(contender, {}).get(quantity)
    if value is None:
        return ""
    if quantity == "peak_bytes":
        return report.size(value)
    if contender in (OURS, FLOOR):
        return report.duration(value)
    return headline.cell(workload, contender, quantity)


def _errors(workloads: list[Json]) -> Iterator[str]:
    rows = [
        [workload["name"], name, outcome["error"].splitlines()[0]]
        for workload in workloads
        for name, outcome in {**workload["timings"], OURS: workload}.items()
        if "error" in outcome
    ]
    if rows:
        yield report.table(["Workload", "Contender", "Error"], rows)


def _targets(algorithms: Json) -> Iterator[tuple[tuple[str, str, str], Json]]:
    """Yield each goal, after the cells that identify it: its algorithm, workload and wording."""
    for name, result in algorithms.items():
        for workload in result["workloads"]:
            for goal in workload["goals"]:
                where = f"{goal['device']}, {QUANTITIES[goal['mode']]}"
                yield (f"`{name}`", workload["name"], f"{where}: {report.target(goal)}"), goal


def _verdicts(workload: Json, mode: str) -> str:
    goals = (x for x in workload["goals"] if x["mode"] == mode and x["measured"] is not None)
    return "; ".join(f"{report.target(goal)}: {goal['verdict']}" for goal in goals)


def _host_times(algorithms: Json) -> Iterator[str]:
    rows = []
    for name, result in algorithms.items():
        timed = [x for x in result.get("static", {}).get("compiled", ()) if x.get("host_us")]
        if timed:
            spans = (_span([x[key] for x in timed]) for key in ("host_us", "unplanned_host_us"))
            rows.append([f"`{name}`", *spans])
    if rows:
        yield "### Host time of the Triton backend"
        yield (
            "This is the time that one eager call spends in Python, as a range over the "
            "algorithm's workloads. No kernel runs."
        )
        yield report.table(["Algorithm", "With a launch plan", "With no plan"], rows)


def _span(microseconds: list[float]) -> str:
    ends = dict.fromkeys(f"{end(microseconds):,.0f}" for end in (min, max))
    return f"{' to '.join(ends)} µs"
