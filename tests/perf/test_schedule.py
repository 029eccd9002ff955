"""The order and the budget of `gpu-report`, on the fake clock of a simulated H100."""

import json
import shutil
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import pytest

from tokensieve import _files
from tokensieve.cli import main
from tokensieve.perf.gpu_report import ledger, stages, units
from tokensieve.perf.harness import suite
from tokensieve.perf.output import summary

ALGORITHMS = suite.algorithms()
PLAN = units.plan(ALGORITHMS, rehearsal=False)
WORKLOADS = {(a, each.name) for a in ALGORITHMS for each in suite.load(a).with_sweep()}
H100 = units.describe_machine(rehearsal=True)._replace(memory_bytes=85 * 10**9)
CORES, STARTING = 16, 10
# The seconds for which a unit keeps one worker busy. The fractions come from a run on an H200: a
# stage's time, times its workers, over the units that it finished. The rest are estimates.
SECONDS = {
    **dict.fromkeys(units.OFFLINE, 98 * 16 / 164),
    "parity": 118 * 7 / 88,
    "graphs": 38 / 10,
    "tune": 160 / 25,
    **dict.fromkeys(("inductor", "rivals"), 273 / 9),
    **dict.fromkeys(("ours", "retime", "originals"), 5),
    "requests": 25,
}


class Gpu:
    """Stands for the clock and the workers, which share a stage's time between them.

    A unit takes its stage's time, or one in `slow`. A stage with several workers must start them.
    """

    def __init__(self):
        self.now, self.started, self.slow, self.results = 0.0, [], {}, {}
        self.workers, self.count_workers = {}, stages._workers
        self.is_starting = False

    def start_stage(self, stage, _):
        self.workers[stage] = self.count_workers(stage, H100)
        self.is_starting = self.workers[stage] > 1 or stage == "requests"
        return 1

    def call(self, function, *arguments, timeout):
        if function is units.describe_machine:
            self.now += STARTING
            return function(*arguments)
        unit = arguments[0]
        self.started.append(unit)
        seconds = self.slow.get(unit, SECONDS[unit.stage] / self.workers.get(unit.stage, 1))
        seconds, self.is_starting = seconds + STARTING * self.is_starting, False
        self.now += min(seconds, timeout + 0.001)
        if seconds > timeout:
            raise TimeoutError("no result")
        if self.results.get(unit):
            return self.results[unit].pop(0)
        if unit.stage in units.CHECKS:
            outcome = {"algorithm": unit.algorithm, "case": unit.name, "status": "pass"}
            return {"outcome": {**outcome, "detail": "fine"}}
        if unit.stage not in units.TIMED:
            return {"entries": 0}
        times = {"median_us": len(self.started)}
        modes = {"eager": times, "graph": times, "peak_bytes": 0}
        heading = {"original": "", "copy_bandwidth": 1e15}
        return {"heading": heading, "timings": dict.fromkeys(units.TIMED[unit.stage], modes)}

    def stop(self):
        pass


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A rehearsal of the whole plan, not of its miniature."""
    gpu = Gpu()
    for module in (stages, ledger, "tokensieve.cli.gpu_report"):
        name = getattr(module, "__name__", module)
        monkeypatch.setattr(f"{name}.time", SimpleNamespace(monotonic=lambda: gpu.now))
    monkeypatch.setattr(stages, "new_worker", lambda *_, **__: gpu)
    monkeypatch.setattr(stages, "_workers", gpu.start_stage)
    monkeypatch.setattr(stages.os, "sched_getaffinity", lambda _: range(CORES))
    monkeypatch.setattr(units, "plan", lambda a, _, s, plan=units.plan: plan(a, False, s))
    monkeypatch.setattr(units, "load", lambda algorithm, _: suite.load(algorithm))
    for name in ("TOKENSIEVE_CACHE_DIR", "TOKENSIEVE_IGNORE_CACHE"):  # The command sets them.
        monkeypatch.setenv(name, "")
    gpu.report = lambda *more: main(["gpu-report", "--rehearse", "--out", str(tmp_path), *more])
    gpu.file = lambda name: next(tmp_path.glob(f"*/{name}"))
    gpu.read = lambda name: json.loads(gpu.file(name).read_bytes())
    return gpu


def ratios_to(gpu, rival):
    """Return the algorithms whose headline has a ratio to `rival` in the report."""
    headlines = summary.headlines(gpu.read("bench.json"))
    return [name for name, each in headlines.items() if summary.ratio(each, rival, "graph")]


def test_nine_minutes_give_the_graph_checks_every_headlines_ratio_and_much_parity(gpu, monkeypatch):
    written, write = Counter(), _files.write
    monkeypatch.setattr(_files, "write", lambda p, x: written.update([p.name]) or write(p, x))
    assert gpu.report("--minutes", "9") == 3
    assert gpu.now == pytest.approx(540, abs=0.01)
    assert (gpu.started[-1].stage, gpu.workers["parity"]) == ("parity", 4)
    assert ratios_to(gpu, "eager original") == ALGORITHMS
    checked = {(case["algorithm"], case["case"]) for case in gpu.read("check.json")["cases"]}
    cases = {(a, case.name): case for a in ALGORITHMS for case in suite.load(a).cases}
    assert {name for name, case in cases.items() if case.streams} <= checked
    assert len(checked) > len(cases) / 2
    assert written["report.md"] <= 540 / ledger.PUBLISH_SECONDS + 5 < written["units.json"]


def test_half_an_hour_gives_all_parity_whole_requests_and_torch_compile(gpu):
    gpu.report("--minutes", "30")
    assert {x for x in PLAN if x.stage in (*units.CHECKS, "requests")} <= set(gpu.started)
    compiled = {
        unit.algorithm for unit in PLAN[: PLAN.index(FIRST_OF_THE_REST)] if unit.stage == "inductor"
    }
    assert compiled <= set(ratios_to(gpu, "torch.compile"))
    assert len(compiled) > len(ALGORITHMS) / 2


def scale_of(unit):
    is_a_workload = unit.stage not in (*units.CHECKS, "requests")
    return suite.load(unit.algorithm).named(unit.name).scale if is_a_workload else None


FIRST_OF_THE_REST = next(unit for unit in PLAN if scale_of(unit) == 0)


def test_the_plan_goes_by_worth_and_has_each_unit_once():
    first, rest = PLAN[: PLAN.index(FIRST_OF_THE_REST)], PLAN[PLAN.index(FIRST_OF_THE_REST) :]
    assert [stage for stage, _ in groupby(unit.stage for unit in first)] == [
        "compile", "graphs", "ours", "originals", "parity", "requests", "inductor", "rivals",
    ]  # fmt: skip
    assert set(map(scale_of, first)) == {1, None}
    kinds = (
        "tuning"
        if x.stage in ("candidates", "tune", "retime")
        else "sweep"
        if scale_of(x)
        else "rest"
        for x in rest
    )
    assert [kind for kind, _ in groupby(kinds)] == ["rest", "tuning", "sweep"]
    assert len(set(PLAN)) == len(PLAN)
    for stage in ("compile", "ours", "originals"):
        assert {unit[1:3] for unit in PLAN if unit.stage == stage} == WORKLOADS


@pytest.mark.parametrize("out", ["elsewhere", "elsewhere/{}"])
def test_a_copy_of_the_folder_resumes_and_compiles_only_for_what_is_left(gpu, tmp_path, out):
    planned = units.plan(["ref2va"], False, ["compile", "ours"])
    first, second, *_ = (unit for unit in planned if unit.stage == "ours")
    gpu.slow[second] = 150
    assert gpu.report("ref2va", "--stage", "compile", "--stage", "ours", "--minutes", "1") == 3
    assert {first, second._replace(stage="compile")} <= set(gpu.started)

    folder, gpu.started = gpu.file("units.json").parent, []
    shutil.move(folder, tmp_path / "elsewhere" / folder.name)
    place = "--out", str(tmp_path / out.format(folder.name))
    assert gpu.report("ref2va", "--stage", "compile", "--stage", "ours", *place) == 0
    assert [unit.stage for unit in gpu.started if unit.name == second.name][:1] == ["compile"]
    assert not {first, first._replace(stage="compile")} & set(gpu.started)


def test_a_run_compiles_for_tuning_that_is_left_and_a_finished_report_does_nothing(gpu):
    gpu.report("ref2va", "--minutes", "3")
    for first in (gpu.started[:1], []):
        gpu.started.clear()
        assert (gpu.report("ref2va"), gpu.started[:1]) == (0, first)


def test_the_folder_of_other_code_is_refused(gpu, monkeypatch, capsys):
    gpu.report("ref2va", "--stage", "graphs")
    monkeypatch.setattr(ledger, "_fingerprint", lambda *_: "edited")
    assert gpu.report("ref2va", "--out", str(gpu.file("units.json").parent)) == 2
    assert "or on other code or versions" in capsys.readouterr().err


def test_a_case_that_lacks_memory_runs_again_alone_and_is_otherwise_a_failure(gpu, monkeypatch):
    monkeypatch.setattr(stages, "_workers", lambda *_: 4)
    fits_alone, never_fits, *_ = planned = units.plan(["ref2va"], False, ["parity"])
    outcome = {"algorithm": "ref2va", "case": "large", "status": "skip", "detail": "no room"}
    skipped = {"outcome": outcome, "error": "OutOfMemoryError: it was skipped", "wrong": False}
    gpu.results = {fits_alone: [skipped], never_fits: [skipped] * 2}
    assert gpu.report("ref2va", "--stage", "parity") == 1
    assert set(gpu.started[len(planned) :]) == {fits_alone, never_fits}
    checks = gpu.read("check.json")
    statuses = Counter(case["status"] for case in checks["cases"])
    assert (checks["passed"], statuses) == (False, {"pass": len(planned) - 1, "skip": 1})
    assert gpu.report("ref2va", "--stage", "parity", "--retry") == 0


def test_the_released_names_of_the_stages_still_cover_their_work():
    named = {
        stage: set(units.plan(ALGORITHMS, False, [stage]))
        for stage in ("compile", "parity", "graphs", "requests", "tune", "bench", "sweep")
    }
    assert sorted(unit for part in named.values() for unit in part) == sorted(PLAN)
    assert {suite.load(u.algorithm).named(u.name).scale for u in named["bench"]} == {0, 1}


def test_a_unit_that_cannot_fit_is_passed_over_until_it_can(gpu):
    first, *rest = units.plan(["cdpruner"], False, ["tune"])
    gpu.slow[first], command = 150, ("cdpruner", "--stage", "tune")
    assert [gpu.report(*command, "--minutes", "1") for _ in range(3)] == [3, 3, 3]
    assert gpu.started == [first, *rest]
    assert (gpu.report(*command), gpu.started[-1]) == (0, first)


def test_slow_tuning_lets_the_others_go_first_and_is_timed_again(gpu):
    first, *rest = units.plan(["ref2va"], False, ["tune"])
    gpu.results[first] = [{"paused": True}] * 2
    assert gpu.report("ref2va", "--stage", "retime") == 0
    retimed, gpu.started = gpu.started, []
    assert gpu.report("ref2va", "--stage", "tune", "--stage", "retime") == 0
    assert gpu.started == [first, *rest, first, first, *retimed]


def test_the_stages_times_are_merged_and_a_wrong_result_has_none(gpu):
    right, wrong, *_ = units.plan(["vidcom2"], False, ["ours"])
    gpu.results[wrong] = [{"error": "ParityError: off", "wrong": True}]
    gpu.slow[right._replace(stage="rivals")] = 1e3
    assert gpu.report("vidcom2") == 1
    workloads = {w["name"]: w for w in gpu.read("bench.json")["algorithms"]["vidcom2"]["workloads"]}
    timings = workloads[right.name]["timings"]
    retimed = gpu.started.index(right._replace(stage="retime")) + 1
    assert timings["tokensieve"]["graph"] == {"median_us": retimed}
    assert list(timings) == ["tokensieve", "eager original", "reference", "torch.compile", "floor"]
    assert timings["torch.compile"] == {"error": "no result"}
    assert "tokensieve" not in workloads[wrong.name]["timings"]
    assert (gpu.report("vidcom2"), gpu.report("vidcom2", "--retry")) == (1, 1)
    retried = [unit for unit in gpu.started[-4:] if unit.stage not in units.AHEAD]
    assert set(retried) == {wrong, right._replace(stage="rivals")}


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved.pop("units"),
        lambda saved: saved["units"][0].update(unit=["parity"]),
        lambda saved: saved["units"][0].update(result={}),
    ],
)
def test_a_damaged_units_file_is_named(gpu, capsys, damage):
    gpu.report("ref2va", "--stage", "graphs")
    saved = gpu.read("units.json")
    damage(saved)
    gpu.file("units.json").write_text(json.dumps(saved))
    assert gpu.report("ref2va") == 2
    assert "units.json is damaged" in capsys.readouterr().err
