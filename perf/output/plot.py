"""Draw the results of `bench`. This module needs matplotlib, which the `plot` extra installs."""

import io
import math
from typing import Any

from matplotlib.figure import Figure

from tokensieve.perf.harness import floors, results_file
from tokensieve.perf.harness.suite import COMPILED, FLOOR, ORIGINAL, OURS, REFERENCE

Json = dict[str, Any]

COLOURS = {OURS: "C0", ORIGINAL: "C3", COMPILED: "C1", REFERENCE: "C2", FLOOR: "grey"}
STYLES = {"eager": "o-", "graph": "s--"}
PANELS_IN_A_ROW = 4


def series(result: Json) -> dict[tuple[str, str], list[tuple[float, float]]]:
    """Return the points of each curve, by contender and timing mode.

    A point is the input's size in megabytes and the median time in microseconds. The smallest input
    comes first.
    """
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    sweep = [workload for workload in result["workloads"] if workload.get("scale")]
    for workload in sorted(sweep, key=lambda workload: workload["scale"]):
        for name, modes in workload["timings"].items():
            for mode in filter(modes.__contains__, STYLES):
                point = workload["input_bytes"] / 1e6, modes[mode]["median_us"]
                points.setdefault((name, mode), []).append(point)
    return points


def render(results: Json, file_format: str) -> bytes:
    """Plot time against input size, with one panel for each algorithm."""
    algorithms = floors.without_faulty(results)["algorithms"]
    rows, columns = (
        math.ceil(len(algorithms) / PANELS_IN_A_ROW),
        min(len(algorithms), PANELS_IN_A_ROW),
    )
    figure = Figure(figsize=(max(3.2 * columns, 7), 1 + 3 * rows), layout="constrained")
    figure.suptitle(results_file.provenance(results), fontsize=9, wrap=True)
    figure.supylabel("median time, µs", fontsize=10)
    lines = {}
    for place, (algorithm, result) in enumerate(algorithms.items(), start=1):
        panel = figure.add_subplot(rows, columns, place)
        for (name, mode), points in series(result).items():
            label = name if name == FLOOR else f"{name}, {mode}"
            style = ":" if name == FLOOR else STYLES[mode]
            (lines[label],) = panel.loglog(*zip(*points, strict=True), style, color=COLOURS[name])
        panel.set(title=algorithm, xlabel="input, MB")
        panel.tick_params(which="minor", labelbottom=False, labelleft=False)
    if lines:
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return encode(figure, file_format)


def encode(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=90)
    return content.getvalue()
