"""Plot right answers against the time to the first token. This needs the `plot` extra."""

import io
import math
import statistics

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tokensieve._console import one_line
from tokensieve.evaluation.quality import summary
from tokensieve.evaluation.quality.settings import UNPRUNED
from tokensieve.evaluation.quality.summary import Json, Row

MARKERS = "os^vDPX<>"  # Nine markers and ten colours tell ninety settings apart.


def points(results: Json) -> dict[str, list[Row]]:
    """Return each group's rows that have both a time and questions with known answers."""
    if results["version"] == 1:
        return {}
    groups = {
        group: [row for row in rows.values() if row.marks and row.seconds]
        for group, rows in summary.by_group(results).items()
    }
    return {group: rows for group, rows in groups.items() if rows}


# A label is never a formula, and an SVG holds it as text, for a viewer's fonts to show any script.
@matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"})
def render(results: Json, file_format: str) -> bytes:
    """Draw a panel for each group, with a point and its 95% interval for each setting."""
    groups = points(results)
    names = list(dict.fromkeys(row.name for rows in groups.values() for row in rows))
    columns = math.ceil(math.sqrt(len(groups)))
    lines = math.ceil(len(groups) / columns)
    figure = Figure(figsize=(5 * columns + 2.6, 3.8 * lines + 0.4), layout="constrained")
    figure.suptitle(one_line(results["model"]), fontsize=10)
    handles: dict[str, Line2D] = {}
    for number, (group, rows) in enumerate(groups.items(), 1):
        panel = figure.add_subplot(lines, columns, number)
        handles |= {row.name: _draw(panel, row, names.index(row.name)) for row in rows}
        panel.set_title(f"{one_line(group)}, {len(rows[0].marks)} questions")
        panel.set(xlabel="time to the first token, s", ylabel="right answers, %", ylim=(-3, 103))
        panel.set_xlim(left=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(
        handles.values(), [*map(one_line, handles)], loc="outside right center", frameon=False
    )
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=90)
    return content.getvalue()


def _draw(panel: Axes, row: Row, index: int) -> Line2D:
    assert row.seconds is not None
    share, colour = 100 * statistics.fmean(row.marks), f"C{index}"
    if row.name == UNPRUNED:
        colour = "black"
        panel.axhline(share, color=colour, linestyle=":", linewidth=0.8)
    low, high = summary.interval(row.marks)
    panel.plot(
        [row.seconds, row.seconds], [100 * low, 100 * high], color=colour, linewidth=1, alpha=0.5
    )
    return panel.plot([row.seconds], [share], MARKERS[index % len(MARKERS)], color=colour)[0]
