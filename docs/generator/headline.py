"""Summarise a GPU's results in one table, with one production workload for each algorithm."""

from matplotlib.figure import Figure

from tokensieve.perf.harness import results_file
from tokensieve.perf.harness.suite import COMPILED, ORIGINAL, OURS
from tokensieve.perf.output import report
from tokensieve.perf.output.plot import COLOURS, encode
from tokensieve.perf.output.summary import Json, headlines, median, ratio

CONTENDERS = (OURS, ORIGINAL, COMPILED)
MODES = {"graph": "On the device", "eager": "As an eager call"}


def render(results: Json) -> str:
    rows = [
        [f"`{algorithm}`, {workload['name']}" if mode == "graph" else "", title.lower()]
        + [cell(workload, contender, mode) for contender in CONTENDERS]
        for algorithm, workload in headlines(results).items()
        for mode, title in MODES.items()
    ]
    table = report.table(["Workload", "Time", "tokensieve", "Original", "`torch.compile`"], rows)
    where = results_file.provenance(results)
    note = "A number in brackets is that time divided by ours."
    return f"{table}\n\n*These are medians on one {where}. {note}*"


def cell(workload: Json, contender: str, mode: str) -> str:
    """Format a contender's median time. A rival's time is followed by its ratio to ours."""
    time, factor = median(workload, contender, mode), ratio(workload, contender, mode)
    if time is None:
        return report.UNKNOWN
    text = report.duration({"median_us": time})
    if contender == OURS:
        return f"**{text}**"
    return f"{text} ({factor:,.1f}×)" if factor else text


def chart(results: Json) -> bytes:
    """Draw the same table as a bar chart, in PNG."""
    workloads = headlines(results)
    figure = Figure(figsize=(10, 1.2 + 0.6 * len(workloads)), layout="constrained")
    figure.suptitle(results_file.provenance(results), fontsize=9)
    panels, bars = figure.subplots(1, 2, sharex=True, sharey=True), {}
    for panel, (mode, title) in zip(panels, MODES.items(), strict=True):
        for row, workload in enumerate(workloads.values()):
            for place, name in enumerate(CONTENDERS):
                y, time = row + (place - 1) * 0.28, median(workload, name, mode)
                if time:
                    bars[name] = panel.barh(y, time, 0.26, color=COLOURS[name])
                label = report.duration({"median_us": time}) if time else report.UNKNOWN
                panel.text(time or 10, y, f" {label}", va="center", fontsize=8)
        panel.set(title=title, xscale="log", xlim=(10, 1e6), xlabel="median time, µs (log scale)")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(workloads)), list(workloads))
    panels[0].invert_yaxis()
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=3, frameon=False)
    return encode(figure, "png")
