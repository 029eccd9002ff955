"""Regenerate the parts of the README and the docs that show the results in `perf/results`.

`make docs` runs this module, as `python -m docs.generator.pages`.
"""

from pathlib import Path
from typing import Any

from docs.generator import headline, measured
from tokensieve import _files
from tokensieve.evaluation.quality import tables as quality_tables
from tokensieve.perf.harness import results_file

Json = dict[str, Any]

MARKER = "<!-- `make docs` generates the rest of this page from perf/results. -->"
SUMMARY = (
    "<!-- `make docs` generates this summary from perf/results. -->",
    "<!-- End of the summary. -->",
)
TABLES = (
    "<!-- `make docs` generates these tables from perf/results. -->",
    "<!-- End of the tables. -->",
)


def updated(docs: Path) -> dict[Path, str]:
    """Return the text that each page should have. The text outside the markers is kept."""
    readme, performance, quality = (
        docs.parent / "README.md",
        docs / "performance.md",
        docs / "quality.md",
    )
    tables = [*map(bench_section, _files_in(".")), measured.missing([*map(_bench, _files_in("."))])]
    timed = _filled(performance.read_text("utf-8"), TABLES, "\n\n".join(tables))
    introduction = quality.read_text("utf-8").partition(MARKER)[0] + MARKER
    summary = headline.render(_latest_on_a_gpu())
    return {
        performance: _filled(timed, SUMMARY, summary),
        quality: "\n\n".join([introduction, *map(_quality_section, _files_in("quality"))]) + "\n",
        readme: _filled(readme.read_text("utf-8"), SUMMARY, summary),
    }


def bench_section(file: Path) -> str:
    results = _bench(file)
    return measured.render(results, _plot_name(file) if _has_sweep(results) else None)


def _filled(text: str, markers: tuple[str, str], content: str) -> str:
    start, end = markers
    return f"{text.partition(start)[0]}{start}\n\n{content}\n\n{end}{text.partition(end)[2]}"


def _latest_on_a_gpu() -> Json:
    on_gpus = [each for each in map(_bench, _files_in(".")) if each["environment"]["gpu"]]
    return max(on_gpus, key=lambda results: results["environment"]["time"])


def _has_sweep(results: Json) -> bool:
    workloads = [each for result in results["algorithms"].values() for each in result["workloads"]]
    return any(each["timings"] and each["scale"] not in (0, 1) for each in workloads)


def _bench(file: Path) -> Json:
    return results_file.load(file, "tokensieve.bench")


def _quality_section(file: Path) -> str:
    """Its heading is the file's name, since several runs may be on one kind of device."""
    rendered = quality_tables.render(results_file.load(file, "tokensieve.quality"))
    return f"## The run in `{file.name}`" + "".join(rendered.partition("\n")[1:])


def _files_in(folder: str) -> list[Path]:
    """List a folder's results files, with those from GPUs first."""
    return sorted((results_file.FOLDER / folder).glob("*.json"), key=lambda f: ("cpu" in f.stem, f))


def _plot_name(file: Path) -> str:
    return f"performance-{file.stem}.png"


if __name__ == "__main__":
    from tokensieve.evaluation.quality import plot as quality_plot
    from tokensieve.perf.output import plot

    docs = Path(__file__).parents[1]
    for page, text in updated(docs).items():
        _files.write(page, text.encode())
    _files.write(docs / "summary.png", headline.chart(_latest_on_a_gpu()))
    for source in _files_in("."):
        if _has_sweep(_bench(source)):
            _files.write(docs / _plot_name(source), plot.render(_bench(source), "png"))
    for source in _files_in("quality"):
        if quality_plot.points(answers := results_file.load(source, "tokensieve.quality")):
            _files.write(docs / f"quality-{source.stem}.png", quality_plot.render(answers, "png"))
