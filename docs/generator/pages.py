"""Regenerate the parts of the README and the docs that show the results in `perf/results`.

`make docs` runs this module, as `python -m docs.generator.pages`.
"""

from pathlib import Path
from typing import Any

from docs.generator import answers, headline, measured
from tokensieve import _files
from tokensieve.perf.harness import results_file

Json = dict[str, Any]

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
    runs = [answers.render(_quality(file)) for file in _files_in("quality")]
    gains = answers.headlines(_quality(results_file.FOLDER / "quality/cpu.json"))
    texts = {page: page.read_text("utf-8") for page in (performance, quality, readme)}
    for page, markers, content in (
        (performance, TABLES, "\n\n".join(tables)),
        (quality, TABLES, "\n\n".join(runs)),
        (readme, TABLES, gains),
        (readme, SUMMARY, headline.render(_latest_on_a_gpu())),
    ):
        texts[page] = _filled(texts[page], markers, content)
    return texts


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


def _quality(file: Path) -> Json:
    return results_file.load(file, "tokensieve.quality")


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
        if quality_plot.points(run := _quality(source)):
            _files.write(docs / f"quality-{source.stem}.png", quality_plot.render(run, "png"))
