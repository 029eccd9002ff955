"""Comparing, plotting and exporting results."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch

from tests.helpers import ROOT, python
from tokensieve.cli import main
from tokensieve.perf.harness import bench, results_file, suite
from tokensieve.perf.harness.check import Outcome
from tokensieve.perf.harness.compare import changes
from tokensieve.perf.output import junit, plot, report

CPU = torch.device("cpu")


def results(median, gpu="H100", name="small"):
    """With samples 10% to either side."""
    timing = {"median_us": median, "p10_us": median * 0.9, "p90_us": median * 1.1}
    timings = {
        "tokensieve": {"eager": timing},
        "eager original": {"eager": {"median_us": median**2}},
    }
    workload = {"name": name, "scale": 1, "input_bytes": 10**6, "timings": timings, "goals": []}
    content = results_file.new("bench", CPU)
    content["environment"]["gpu"] = gpu
    result = {"original": "", "copy_bandwidth": 1, "workloads": [workload]}
    return {**content, "algorithms": {"vidcom2": result}}


@pytest.fixture
def compare(tmp_path, monkeypatch):
    def run(old, new, *options):
        (tmp_path / "old.json").write_text(old if isinstance(old, str) else json.dumps(old))
        monkeypatch.setattr(results_file, "new", lambda *_: copy.deepcopy(new))
        monkeypatch.setattr(bench, "run", lambda name, *_: new["algorithms"][name])
        return main(["bench", "vidcom2", "--compare", str(tmp_path / "old.json"), *options])

    return run


@pytest.mark.parametrize(
    ("gpu", "now", "code"),
    [("H100", 50, 0), ("H100", 125, 0), ("H100", 130, 1), (None, 150, 0), (None, 160, 1)],
)
def test_only_a_slowdown_beyond_the_noise_fails(compare, capsys, gpu, now, code):
    assert compare(results(100, gpu), results(now, gpu)) == code
    assert ("REGRESSED" in capsys.readouterr().out) == bool(code)


def test_a_workload_that_no_longer_runs_has_regressed(compare):
    new = results(100)
    new["algorithms"]["vidcom2"]["workloads"][0].update(timings={}, error="OutOfMemoryError")
    assert compare(results(100), new) == 1


def test_workloads_that_only_one_file_has_are_named(compare, capsys):
    old, new = results(100), results(100)
    for content, name in ((old, "old name"), (new, "new name")):
        workloads = content["algorithms"]["vidcom2"]["workloads"]
        workloads.append({**workloads[0], "name": name})
    assert compare(old, new) == 0
    rows = [row.split("|")[2:4] for row in capsys.readouterr().out.splitlines()[-2:]]
    assert [[x.strip() for x in row] for row in rows] == [
        ["old name", "before"],
        ["new name", "now"],
    ]


def test_the_old_file_may_be_the_one_that_is_replaced(compare, tmp_path):
    assert compare(results(100), results(200), "--json", str(tmp_path / "old.json")) == 1


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (results(100, "A100"), "measured on A100, and this machine has H100"),
        (results(100, None), "measured on no GPU"),
        ({**results(100), "algorithms": {}}, "no times for vidcom2"),
        (results(100, name="other"), "shares no workload"),
        ({**results(100), "version": 2}, "must have the format and version"),
        ({**results(100), "algorithms": {"vidcom2": []}}, "old.json is damaged"),
        (results(float("nan")), "a time is nan"),
        ("{", "is not JSON"),
    ],
)
def test_what_cannot_be_compared_is_refused(compare, capsys, old, message):
    assert compare(old, results(100)) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_file_from_before_the_sweep_still_opens():
    old = results_file.load(ROOT / "tests/perf/bench-v1.json", "tokensieve.bench")
    assert "`_moments_kernel`" in report.render(old)
    assert plot.render(old, "png").startswith(b"\x89PNG")
    assert [change.regressed for change in changes(old, old)] == [False]


def test_the_plot_has_a_line_for_each_contender(compare, tmp_path):
    new = results(100)
    (small,) = workloads = new["algorithms"]["vidcom2"]["workloads"]
    workloads[:0] = [{**small, "scale": 10, "input_bytes": 10**7}, {**small, "scale": 0}]
    assert plot.series(new["algorithms"]["vidcom2"])["tokensieve", "eager"] == [(1, 100), (10, 100)]
    assert compare(new, new, "--plot", str(tmp_path / "sweep.SVG")) == 0
    assert "eager original, eager" in (tmp_path / "sweep.SVG").read_text("utf-8")
    assert compare(new, new, "--plot", str(tmp_path / "sweep.txt")) == 2


@pytest.mark.parametrize("algorithm", suite.algorithms())
def test_the_sweep_reaches_ten_times_a_production_shape(algorithm):
    definition = suite.load(algorithm)
    sweep = {workload.scale: workload for workload in definition.with_sweep() if workload.scale}
    assert sweep[1].name in [workload.name for workload in definition.workloads]
    assert sweep[10].input_bytes == pytest.approx(10 * sweep[1].input_bytes, rel=0.01)


def test_junit():
    outcomes = [
        Outcome("a", "x < y", "pass", "fine", 0.5),
        Outcome("a", "2³¹", "FAIL", "off by \x1b[1m1\nand more", 1.0),
        Outcome("b", "z", "skip", "needs a GPU"),
    ]
    root = ElementTree.fromstring(junit.render(outcomes))
    assert [root.get(key) for key in ("tests", "failures", "skipped", "time")] == [
        "3",
        "1",
        "1",
        "1.500",
    ]
    assert [(case.get("name"), [x.tag for x in case]) for case in root.iter("testcase")] == [
        ("x < y", []),
        ("2³¹", ["failure"]),
        ("z", ["skipped"]),
    ]


@pytest.mark.long
def test_pytest_benchmark_runs_the_same_workloads(tmp_path):
    saved = tmp_path / "out.json"
    result = python(
        "-m",
        "pytest",
        "tests/benchmarks",
        "-k",
        "vidcom2 and float32 and 576",
        f"--benchmark-json={saved}",
    )
    assert result.returncode == 0, result.stdout
    runs = json.loads(saved.read_bytes())["benchmarks"]
    assert [run["params"]["contender"] for run in runs] == ["tokensieve", "eager original"]
    assert all(0 < run["extra_info"]["floor_us"] < 1e6 * run["stats"]["median"] for run in runs)
