"""`gpu-report --save`."""

import json
import shutil

import pytest
import torch

from docs.generator import headline, pages
from tests.perf.test_gpu_report import ENVIRONMENT, misbehave
from tokensieve.autotune import Gpu, store
from tokensieve.cli import main
from tokensieve.kernels.ref2va._pixels import pixels_config
from tokensieve.kernels.vidcom2._similarity import centres_config
from tokensieve.perf.gpu_report import units
from tokensieve.perf.gpu_report.ledger import Ledger
from tokensieve.perf.gpu_report.units import Unit
from tokensieve.perf.harness import results_file, suite
from tokensieve.perf.output import summary
from tokensieve.perf.output.report import render

KERNELS = {"ref2va": pixels_config, "vidcom2": centres_config}


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(results_file, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(store, "TABLES", tmp_path / "tables")
    return tmp_path / "results/some-gpu.json", tmp_path / "tables/some-gpu.json"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """A report in which each algorithm has passed, and its headline and its table have `time`."""

    def make(commit, time):
        ledger = Ledger(tmp_path / commit, {**ENVIRONMENT, "commit": commit}, rehearsal=False)
        monkeypatch.setenv("TOKENSIEVE_CACHE_DIR", str(ledger.cache))
        for algorithm, kernel in KERNELS.items():
            place = kernel.place((Gpu("Some GPU", 1, 1), torch.uint8, 64))
            for each in (place, place._replace(sizes=(8,), source="outdated")):
                store.save(store.Entry(each, "default", {}, time, time))
            checks = units.plan([algorithm], False, units.CHECKS)
            ledger.done |= {unit: misbehave(unit, None, False) for unit in checks}
            result = {
                "heading": {"original": "x", "copy_bandwidth": 1e15},
                "timings": {"tokensieve": {"graph": {"median_us": time}, "peak_bytes": 0}},
            }
            ledger.record(Unit("ours", algorithm, suite.load(algorithm).scaled(1).name), result)
        return ledger

    return make


def save(ledger, *options):
    ledger.publish()
    return main(["gpu-report", "--save", str(ledger.folder), *options])


@pytest.mark.parametrize("fault", ["not run", "failed", "skipped", "wrong"])
def test_an_algorithm_that_has_not_passed_keeps_its_earlier_results(report, package, capsys, fault):
    assert save(report("older", 9)) == 0
    new, check = report("newer", 5), units.plan(["ref2va"], False, ["graphs"])[0]
    if fault == "not run":
        del new.done[check]
    elif fault == "failed":
        new.record(check, {"error": "AssertionError: off"})
    elif fault == "skipped":
        new.done[check]["outcome"]["status"] = "skip"
    else:
        new.record(Unit("tune", "ref2va", "any"), {"error": "ParityError: off"})
    assert save(new) == save(new) == 0
    assert "ref2va is left out: " in capsys.readouterr().err

    times, table = package
    results = results_file.load(times, "tokensieve.bench")
    assert {
        name: (summary.median(each, "tokensieve", "graph"), environment["commit"])
        for name, each in summary.headlines(results).items()
        for environment in [results_file.environment_of(results, name)]
    } == {"ref2va": (9, "older"), "vidcom2": (5, "newer")}
    assert [entry.tuned_us for entry in store._read(table)] == [9, 5]
    assert "commit newer (ref2va at older)" in headline.render(results)
    assert "commit older" in pages.bench_section(times).partition("## vidcom2")[0]


REQUEST = {
    "name": "a model, an option",
    "video": "2×8×8",
    "transformers": "5.17.0",
    "patches": 0.31,
    "tokens": 0.25,
    "timings": {
        name: {"eager": {"median_us": us}}
        for name, us in (("tokensieve", 2e3), ("unpruned", 5e3), ("plain transformers", 8e3))
    },
}


@pytest.mark.parametrize(
    ("stage", "result", "ratio"),
    [
        (
            "originals",
            {"timings": {"eager original": {"graph": {"median_us": 90}}}},
            "original, graph",
        ),
        ("requests", {"request": REQUEST}, "an option: unpruned, eager"),
    ],
)
def test_a_published_ratio_goes_only_on_request(report, package, capsys, stage, result, ratio):
    def times():
        headlines = summary.headlines(results_file.load(package[0], "tokensieve.bench"))
        return [summary.median(each, "tokensieve", "graph") for each in headlines.values()]

    older = report("older", 9)
    older.record(Unit(stage, "vidcom2", suite.load("vidcom2").scaled(1).name), result)
    assert save(older) == 0
    newer = report("newer", 5)
    for options, expected, verb in (((), [5, 9], "keeps"), (["--drop-ratios"], [5, 5], "loses")):
        assert (save(newer, *options), times()) == (0, expected)
        said = capsys.readouterr().err
        assert (said.startswith(f"vidcom2 {verb}"), ratio in said) == (True, True)


def test_a_whole_request_is_published_with_its_share_of_patches(report, package):
    ledger = report("a", 1)
    ledger.record(Unit("requests", "vidcom2", REQUEST["name"]), {"request": REQUEST})
    assert save(ledger) == 0
    for page in (pages.bench_section(package[0]), (ledger.folder / "report.md").read_text("utf-8")):
        (row,) = (line for line in page.splitlines() if REQUEST["name"] in line)
        cells = [cell.strip() for cell in row.split("|")[3:-1]]
        assert cells == ["2.0 ms", "31%", "25%", "5.0 ms (2.50×)", "8.0 ms (4.00×)"]


@pytest.mark.parametrize("error", ["OutOfMemoryError: full", "ParityError: off"])
def test_the_units_of_the_first_release_are_read(report, package, error):
    """That file names no report, has a stage called bench, and gives only an error's text."""
    (ledger := report("first", 9)).publish()
    checks = [
        {"unit": [stage, algorithm, name, 0], "result": {"outcome": {"status": "pass"}}}
        for stage, algorithm, name, _ in units.plan([*KERNELS], False, units.CHECKS)
    ]
    rows = [*checks, {"unit": ["bench", "ref2va", "any", 0], "result": {"error": error}}]
    first = {"format": "tokensieve.units", "version": 1, "environment": ENVIRONMENT, "units": rows}
    (ledger.folder / "units.json").write_text(json.dumps(first))
    assert main(["gpu-report", "--save", str(ledger.folder)]) == 0
    saved = results_file.load(package[0], "tokensieve.bench")["algorithms"]
    assert [*saved] == (["vidcom2"] if "Parity" in error else ["ref2va", "vidcom2"])


def test_a_copy_of_the_folder_brings_its_tuned_configs(report, tmp_path):
    first = report("a", 1)
    first.record(Unit("tune", "ref2va", "any"), {"entries": 1})
    shutil.copytree(first.folder, tmp_path / "elsewhere" / first.folder.name)
    second = Ledger(tmp_path / "elsewhere", ENVIRONMENT, rehearsal=False)
    current = [entry for entry in store.cached(first.cache) if entry.place.source != "outdated"]
    assert store.cached(second.cache) == current != []


def test_a_report_lists_every_goal_and_every_error(report, package):
    ledger = report("a", 1)
    untimed = suite.load("ref2va").workloads[0].name
    ledger.record(Unit("ours", "ref2va", untimed), {"error": "OutOfMemoryError: no room"})
    assert save(ledger) == 0
    page = render(results_file.load(package[0], "tokensieve.bench"))
    goals = [g for name in KERNELS for each in suite.load(name).workloads for g in each.goals]
    verdicts = [line.split("|")[-2].strip() for line in page.splitlines() if "≥" in line]
    assert (verdicts, "no room" in page) == (["not measured"] * len(goals), True)
    assert "no room" in pages.bench_section(package[0])


def test_with_no_algorithm_passed_nothing_is_saved(report, package, capsys):
    ledger = report("a", 1)
    for algorithm in KERNELS:
        ledger.record(Unit("ours", algorithm, "any"), {"error": "off", "wrong": True})
    assert save(ledger) == 2
    assert "no algorithm has passed" in capsys.readouterr().err
    assert not any(path.exists() for path in package)


@pytest.mark.parametrize(
    ("name", "key"), [("units", "units"), ("bench", "algorithms"), ("table", "entries")]
)
def test_a_damaged_file_is_named_and_nothing_is_saved(report, package, capsys, name, key):
    ledger = report("a", 1)
    ledger.publish()
    path = ledger.folder / f"{name}.json"
    path.write_text(json.dumps({**json.loads(path.read_bytes()), key: [1]}))
    assert save(ledger) == 2
    assert f"{name}.json is damaged" in capsys.readouterr().err
    assert not any(path.exists() for path in package)
