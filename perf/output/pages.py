"""`python -m tokensieve.perf.output.pages DOCS` rewrites the pages that show results."""

import sys
from pathlib import Path
from typing import Any

from tokensieve import _files
from tokensieve.perf.harness import results_file
from tokensieve.perf.output import report, summary
from tokensieve.perf.quality import tables as quality_tables

Json = dict[str, Any]

MARKER = "<!-- `make docs` generates the rest of this page from perf/results. -->"
SUMMARY_START = "<!-- `make docs` generates this summary from perf/results. -->"
SUMMARY_END = "<!-- End of the summary. -->"


def updated(docs: Path) -> dict[Path, str]:
    """Each such page as it should be. What stands outside the markers stays."""
    sections = {
        docs / "performance.md": map(bench_section, _files_in(".")),
        docs / "quality.md": map(_quality_section, _files_in("quality")),
    }
    pages = {
        page: "\n\n".join([page.read_text("utf-8").partition(MARKER)[0] + MARKER, *parts]) + "\n"
        for page, parts in sections.items()
    }
    readme, performance = docs.parent / "README.md", docs / "performance.md"
    pages[performance] = _with_summary(pages[performance])
    return {**pages, readme: _with_summary(readme.read_text("utf-8"))}


def bench_section(file: Path) -> str:
    results = _bench(file)
    picture = f"![Time against size]({_plot_name(file)})\n\n" if _has_sweep(results) else ""
    return picture + report.render(results)


def _with_summary(text: str) -> str:
    before, after = text.partition(SUMMARY_START)[0], text.partition(SUMMARY_END)[2]
    return (
        f"{before}{SUMMARY_START}\n\n{summary.render(_latest_on_a_gpu())}\n\n{SUMMARY_END}{after}"
    )


def _latest_on_a_gpu() -> Json:
    on_gpus = [each for each in map(_bench, _files_in(".")) if each["environment"]["gpu"]]
    return max(on_gpus, key=lambda results: results["environment"]["time"])


def _has_sweep(results: Json) -> bool:
    workloads = [each for result in results["algorithms"].values() for each in result["workloads"]]
    return any(each["timings"] and each["scale"] not in (0, 1) for each in workloads)


def _bench(file: Path) -> Json:
    return results_file.load(file, "tokensieve.bench")


def _quality_section(file: Path) -> str:
    return quality_tables.render(results_file.load(file, "tokensieve.quality"))


def _files_in(folder: str) -> list[Path]:
    """A GPU's come first."""
    return sorted((results_file.FOLDER / folder).glob("*.json"), key=lambda f: ("cpu" in f.stem, f))


def _plot_name(file: Path) -> str:
    return f"performance-{file.stem}.png"


if __name__ == "__main__":
    from tokensieve.perf.output import plot

    docs = Path(sys.argv[1])
    for page, text in updated(docs).items():
        _files.write(page, text.encode())
    _files.write(docs / "summary.png", plot.headlines(_latest_on_a_gpu(), "png"))
    for source in _files_in("."):
        if _has_sweep(_bench(source)):
            _files.write(docs / _plot_name(source), plot.render(_bench(source), "png"))
