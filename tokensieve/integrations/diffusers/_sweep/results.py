"""These classes hold the results of a sweep, and show them as a table or as a plot."""

import io
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tokensieve import _files, _validate


@dataclass(frozen=True)
class Run:
    """This is one run of the request."""

    name: str
    cache: Any
    """The cache that was enabled, or None."""
    steps: int
    """The number of steps that were computed."""
    seconds: float
    """The wall time of the whole request, including the text encoder and the decoder."""
    psnr: dict[str, float]
    """The PSNR in dB against the uncached result, for each output, such as "video" and "audio"."""
    rival: "Run | None" = None
    """For a run with a cache, this is the run with no cache and as many steps, unless it failed."""


@dataclass(frozen=True, repr=False)
class Sweep:
    """This holds the uncached run, and one run for each cache. It prints as a table."""

    uncached: Run
    runs: tuple[Run, ...]

    def fastest(self, psnr: float) -> Run | None:
        """Return the fastest cached run whose every output reaches `psnr` dB, or None."""
        psnr = _validate.number("psnr", psnr, -math.inf, math.inf)
        good = [run for run in self.runs if all(each >= psnr for each in run.psnr.values())]
        return min(good, key=lambda run: run.seconds, default=None)

    def __repr__(self) -> str:
        def cells(run: Run | None) -> list[object]:
            return (
                [None] * len(columns)
                if run is None
                else [run.steps, run.seconds, *run.psnr.values()]
            )

        columns = ["steps", "seconds", *(f"{name} dB" for name in self.uncached.psnr)]
        headers = ["cache", *columns, *(f"rival's {column}" for column in columns)]
        formats = ["", *["", ".2f", *[".1f"] * len(self.uncached.psnr)] * 2]
        runs = self.uncached, *self.runs
        rows = [[run.name, *cells(run), *cells(run.rival)] for run in runs]
        return tabulate(rows, headers, floatfmt=formats, disable_numparse=[0])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw PSNR against time, save it if a path is given, and return the matplotlib figure.

        A run that equals the uncached one has an infinite PSNR, and is left out.
        """
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("a plot needs matplotlib: pip install matplotlib") from error
        outputs = list(self.uncached.psnr)
        size = 7 * len(outputs), 4.5 + 0.2 * len(self.runs)  # The legend has a line for each run.
        figure = Figure(figsize=size, layout="constrained")
        rivals = sorted((run.rival for run in self.runs if run.rival), key=lambda run: run.steps)
        for axes, name in zip(
            figure.subplots(1, len(outputs), squeeze=False)[0], outputs, strict=True
        ):
            for run in self.runs:
                axes.plot(run.seconds, run.psnr[name], "o", label=run.name.replace("$", r"\$"))
            points = [run.seconds for run in rivals], [run.psnr[name] for run in rivals]
            axes.plot(*points, "x--", color="gray", label="no cache, fewer steps")
            axes.axvline(self.uncached.seconds, color="black", label="no cache, all steps")
            axes.set(xlabel="seconds", ylabel=f"{name} PSNR against no cache, dB", xlim=(0, None))
        lines = list(figure.axes[0].lines)
        labels = [str(line.get_label()) for line in lines]
        figure.legend(lines, labels, loc="outside lower center", fontsize="small")
        if path is not None:
            figure.savefig(content := io.BytesIO(), format=Path(path).suffix[1:] or "png")
            _files.write(Path(path), content.getvalue())
        return figure
