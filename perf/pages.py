"""`python -m tokensieve.perf.pages DOCS` rewrites the pages that show the committed results."""

import sys
from pathlib import Path

from tokensieve import _files
from tokensieve.perf import quality_tables, report, results_file

MARKER = "<!-- `make docs` generates the rest of this page from perf/results. -->"


def updated(docs: Path) -> dict[Path, str]:
    """Each such page as it should be. What stands before `MARKER` stays."""
    sections = {
        docs / "performance.md": map(bench_section, _files_in(".")),
        docs / "quality.md": map(_quality_section, _files_in("quality")),
    }
    return {
        page: "\n\n".join([page.read_text("utf-8").partition(MARKER)[0] + MARKER, *parts]) + "\n"
        for page, parts in sections.items()
    }


def bench_section(file: Path) -> str:
    tables = report.render(results_file.load(file, "tokensieve.bench"))
    return f"![Time against size]({_plot_name(file)})\n\n{tables}"


def _quality_section(file: Path) -> str:
    return quality_tables.render(results_file.load(file, "tokensieve.quality"))


def _files_in(folder: str) -> list[Path]:
    return sorted((results_file.FOLDER / folder).glob("*.json"))


def _plot_name(file: Path) -> str:
    return f"performance-{file.stem}.png"


if __name__ == "__main__":
    from tokensieve.perf import plot

    docs = Path(sys.argv[1])
    for page, text in updated(docs).items():
        _files.write(page, text.encode())
    for source in _files_in("."):
        picture = plot.render(results_file.load(source, "tokensieve.bench"), "png")
        _files.write(docs / _plot_name(source), picture)
