"""A report lists the decisions that a step cache made during a request."""

from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    """This is the decision for one step of one guidance branch."""

    step: int
    branch: int
    errors: tuple[float, ...]
    """The values that were compared with the threshold. There is one for each stream where video
    and audio are judged separately, and none if nothing was compared. Each is its batch's worst."""
    threshold: float | None
    reason: str | None
    """Why the step was computed, or None if it was skipped."""

    @property
    def skipped(self) -> bool:
        return self.reason is None

    @property
    def error(self) -> float | None:
        """The largest of `errors`, which is the one that decides, or None if there are none."""
        return float(np.max(self.errors)) if self.errors else None


class Report(tuple[Row, ...]):
    """This is a tuple of rows, ordered by step and then by branch, that prints as a table."""

    def __repr__(self) -> str:
        cells = [
            (
                str(row.step),
                str(row.branch),
                ", ".join(f"{error:.4g}" for error in row.errors),
                "" if row.threshold is None else f"{row.threshold:g}",
                "skipped" if row.skipped else f"computed: {row.reason}",
            )
            for row in self
        ]
        headers = "step", "branch", "error", "threshold", "decision"
        # A vendored copy cannot count on tabulate, so this lays the table out itself.
        columns = zip(headers, *cells, strict=True)
        widths = [max([len(header) + 2, *map(len, column)]) for header, *column in columns]
        lines = [headers, ["-" * width for width in widths], *cells]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
