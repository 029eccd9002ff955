"""Comparing, plotting and exporting results."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import ROOT, python
from tokensieve.cli import main
from tokensieve.perf.harness import bench, results_file, suite
from tokensieve.perf.harness.check import Outcome
from tokensieve.perf.harness.compare import changes
from tokensieve.perf.harness.occupancy import resident_warps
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


@pytest.fixture
def saved(tmp_path):
    def run(old, new):
        for name, content in (("old.json", old), ("new.json", new)):
            (tmp_path / name).write_text(json.dumps(content))
        return main(["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")])

    return run


@pytest.mark.parametrize(
    ("gpu", "now", "code"),
    [
        *(("H100", 50, 0), ("H100", 104, 0), ("H100", 125, 3), ("H100", 130, 1)),
        *((None, 125, 0), (None, 150, 3), (None, 160, 1)),
    ],
)
def test_only_a_slowdown_beyond_the_noise_has_regressed(compare, saved, capsys, gpu, now, code):
    for command in (compare, saved):
        assert command(results(100, gpu), results(now, gpu)) == code
        row = capsys.readouterr().out.splitlines()[-3]
        assert row.split("|")[-2].strip() == {0: "ok", 1: "REGRESSED", 3: "too noisy"}[code]


def spread(*times):
    content = results(1, gpu=None)
    (workload,) = content["algorithms"]["vidcom2"]["workloads"]
    names = "p10_us", "median_us", "p90_us"
    workload["timings"]["tokensieve"]["eager"] = dict(zip(names, sorted(times), strict=True))
    return content


SPREADS = st.lists(st.floats(1, 1e4), min_size=3, max_size=3).map(sorted)


@given(SPREADS, SPREADS)
@example([325, 529, 4691], [1000, 5400, 6000])
@example([325, 5400, 6000], [5300, 5400, 5500])
def test_a_time_that_has_grown_never_passes_and_an_equal_one_always_does(old, new):
    (change,), (same,) = (changes(spread(*old), spread(*each)) for each in (new, old))
    assert same.regressed is False
    if new[1] > 2 * old[1] or new[0] > 2 * old[0]:
        assert change.regressed is not False


def with_figures(launches=1, read=1000, torch_ops=(), gpu=None, **changed):
    launch = {
        "kernel": "k",
        "warps": 4,
        "registers": 56,
        "spilled": 0,
        "shared_bytes": 0,
        **changed,
    }
    compiled = {"workload": "w", "torch_ops": torch_ops, "launches": [launch] * launches}
    traffic = {"workload": "w", "launches": [{"read": {"x": read}, "written": {"y": 0}}]}
    static = {"target": "sm_90", "compiled": [compiled], "traffic": traffic}
    return {**results(1, gpu), "algorithms": {"evs": {"workloads": [], "static": static}}}


@pytest.mark.parametrize(
    ("old", "new", "figure"),
    [
        ({}, {"spilled": 8}, "spills of k"),
        ({}, {"kernel": "new", "spilled": 8}, "spills of new"),
        ({}, {"launches": 2}, "launches"),
        ({}, {"torch_ops": ["fill_"]}, "launches"),
        ({}, {"read": 1100}, "bytes moved"),
        ({}, {"registers": 57}, "registers of k"),
        ({"registers": 57}, {"registers": 64}, None),  # They are handed out in eights.
        ({"registers": 16}, {"registers": 32}, None),  # The warps are the limit.
        ({"shared_bytes": 10**5}, {"shared_bytes": 10**5, "registers": 200}, None),
        ({"spilled": 8, "launches": 2}, {"read": 1004, "gpu": "another machine's"}, None),
    ],
)
def test_static_figures_are_compared(saved, capsys, old, new, figure):
    assert saved(with_figures(**old), with_figures(**new)) == bool(figure)
    rows = [row.split("|") for row in capsys.readouterr().out.splitlines() if "REGRESSED" in row]
    assert [row[3].strip() for row in rows] == [figure] * bool(figure)


@pytest.mark.parametrize(
    ("kernel", "warps"),
    [((32, 4, 0), 64), ((33, 4, 0), 48), ((255, 8, 0), 8), ((24, 1, 0), 32), ((32, 4, 2**16), 12)],
)
def test_occupancy(kernel, warps):
    assert resident_warps(*kernel) == warps


def test_saved_runs_that_cannot_be_compared_are_refused(saved, capsys):
    assert saved(results(1, "A100"), results(1)) == 2
    assert saved(results(1), with_figures()) == 2
    assert saved(with_figures(), with_figures(registers="many")) == 2
    assert main(["compare", "absent.json", "absent.json"]) == 2
    causes = "measured on A100", "shares no workload", "new.json is damaged", "cannot read"
    for cause, line in zip(causes, capsys.readouterr().err.splitlines(), strict=True):
        assert cause in line


def test_the_committed_figures_cover_every_algorithm_for_the_pinned_triton():
    committed = results_file.load(results_file.FOLDER / "static/sm_90.json", "tokensieve.bench")
    assert list(committed["algorithms"]) == suite.algorithms(), "run make figures"
    pin = f"FIGURES_TRITON := {committed['environment']['triton']}\n"
    assert pin in (ROOT / "Makefile").read_text("utf-8")
    assert "test-figures" in (ROOT / ".ci/run").read_text("utf-8")


def rows_of(content):
    lines = (line for line in report.render(content).splitlines() if line.startswith("| "))
    headers, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[1]: dict(zip(headers, row, strict=True)) for row in rows}


def test_the_table_has_the_ratio_to_each_rival_and_the_rates():
    content = results(100)
    (workload,) = content["algorithms"]["vidcom2"]["workloads"]
    workload["timings"]["tokensieve"]["graph"] = {"median_us": 10}
    workload["timings"]["variant"] = {"eager": {"median_us": 50}, "graph": {"median_us": 25}}
    workload["floor_bytes"] = 10**7
    assert "TFLOP/s" not in rows_of(content)["variant"]
    workload["flops"] = 10**9
    columns = "Eager ratio", "Graph ratio", "GB/s", "TFLOP/s"
    assert {name: [row[x] for x in columns] for name, row in rows_of(content).items()} == {
        "tokensieve": ["", "", "1,000.0", "100.000"],
        "eager original": ["100.00×", "", "1.0", "0.100"],
        "variant": ["0.50×", "2.50×", "400.0", "40.000"],
    }


@pytest.mark.parametrize(("rival", "is_shown"), [(60, True), (40, False)])
def test_a_floor_that_a_rival_beats_is_not_shown(rival, is_shown):
    content = results(100)
    timings = content["algorithms"]["vidcom2"]["workloads"][0]["timings"]
    timings |= {"floor": {"graph": {"median_us": 50}}, "variant": {"eager": {"median_us": rival}}}
    assert ("floor" in rows_of(content)) == is_shown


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
    assert {change.regressed for change in changes(old, old)} == {False}


def test_the_plot_has_a_line_for_each_contender(compare, tmp_path):
    new = results(100)
    (small,) = workloads = new["algorithms"]["vidcom2"]["workloads"]
    workloads[:0] = [{**small, "scale": 10, "input_bytes": 10**7}, {**small, "scale": 0}]
    assert plot.series(plot.panels(new)["vidcom2"])["tokensieve", "eager"] == [(1, 100), (10, 100)]
    small["timings"]["$\\mine\v$"] = {"eager": {"median_us": 1}}
    assert compare(new, new, "--plot", str(tmp_path / "sweep.SVG")) == 0
    picture = (tmp_path / "sweep.SVG").read_text("utf-8")
    assert all(f"{name}, eager" in picture for name in ("eager original", "$\\mine $"))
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
