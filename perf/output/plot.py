"""Draw the results of `bench`. This module needs matplotlib, which the `plot` extra installs."""

import io
import math
from typing import Any

from matplotlib.figure import Figure

from tokensieve._console import one_line
from tokensieve.perf.harness import floors, results_file
from tokensieve.perf.harness.suite import COMPILED, FLOOR, ORIGINAL, OURS, REFERENCE

Json = dict[str, Any]

COLOURS = {OURS: "C0", ORIGINAL: "C3", COMPILED: "C1", REFERENCE: "C2", FLOOR: "grey"}
STYLES = {"eager": "o-", "graph": "s--"}
PANELS_IN_A_ROW = 4


def panels(results: Json) -> dict[str, list[Json]]:
    """Return the workloads of each panel by its title, with the smallest input first.

    An algorithm's sweep has one panel. A user's own sizes have one for each kind of workload.
    """
    found = {}
    for algorithm, result in results["algorithms"].items():
        workloads = sorted(result["workloads"], key=lambda workload: workload["input_bytes"])
        curves = sorted({workload["curve"] for workload in workloads if "curve" in workload})
        for curve in curves:
            own = [workload for workload in workloads if workload["curve"] == curve]
            smallest = one_line(own[0]["name"])
            found[algorithm if len(curves) == 1 else f"{algorithm}, from\n{smallest}"] = own
        if not curves:
            found[algorithm] = [workload for workload in workloads if workload.get("scale")]
    return found


def series(workloads: list[Json]) -> dict[tuple[str, str], list[tuple[float, float]]]:
    """Return the points of each line, by contender and timing mode.

    A point is the input's size in megabytes and the median time in microseconds.
    """
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for workload in workloads:
        for name, modes in workload["timings"].items():
            for mode in filter(modes.__contains__, STYLES):
                point = workload["input_bytes"] / 1e6, modes[mode]["median_us"]
                points.setdefault((name, mode), []).append(point)
    return points


def render(results: Json, file_format: str) -> bytes:
    """Plot time against input size."""
    titled = panels(floors.without_faulty(results))
    rows, columns = math.ceil(len(titled) / PANELS_IN_A_ROW), min(len(titled), PANELS_IN_A_ROW)
    figure = Figure(figsize=(max(3.2 * columns, 7), 1 + 3 * rows), layout="constrained")
    figure.suptitle(results_file.provenance(results), fontsize=9, wrap=True)
    figure.supylabel("median time, µs", fontsize=10)
    lines, colours = {}, dict(COLOURS)
    for place, (title, workloads) in enumerate(titled.items(), start=1):
        panel = figure.add_subplot(rows, columns, place)
        for (name, mode), points in series(workloads).items():
            label = name if name == FLOOR else f"{one_line(name)}, {mode}"
            style = ":" if name == FLOOR else STYLES[mode]
            colour = colours.setdefault(name, f"C{len(colours) - 1}")
            (lines[label],) = panel.loglog(*zip(*points, strict=True), style, color=colour)
        panel.set_title(title, parse_math=False)
        panel.set_xlabel("input, MB")
        panel.tick_params(which="minor", labelbottom=False, labelleft=False)
    if lines:
        legend = figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=4, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return encode(figure, file_format)


def encode(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=90)
    return content.getvalue()
