"""The GPU report's whole control flow, on a CPU."""

import json
import math
import os
import time
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from docs.generator import pages
from tests.helpers import ROOT, python
from tokensieve.autotune import TUNABLES, store, tuner
from tokensieve.cli import main
from tokensieve.perf.gpu_report import stages, units
from tokensieve.perf.gpu_report.ledger import Ledger
from tokensieve.perf.gpu_report.units import Machine, Unit
from tokensieve.perf.harness import results_file, suite
from tokensieve.perf.harness.meter import Rehearsal

ENVIRONMENT = {**results_file.new("bench", torch.device("cpu"))["environment"], "gpu": "Some GPU"}
MACHINE = Machine(ENVIRONMENT, None, 0)
ALGORITHMS = suite.algorithms()

BARE = """
import sys
for extra in "PIL av diffusers matplotlib pyarrow pytest torchvision transformers".split():
    sys.modules[extra] = None
"""


@pytest.mark.long
@pytest.mark.interpreter
def test_a_rehearsal_runs_every_stage_with_no_extra_and_is_never_a_result(tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    command = "-m", "tokensieve", "gpu-report", "--rehearse", "--out", tmp_path / "out"
    result = python(*command, PYTHONPATH=str(tmp_path))
    planned = [unit for unit in units.plan(ALGORITHMS, True) if unit.stage != "requests"]
    assert "`requests` is left out, because it needs transformers" in result.stderr
    assert result.stdout.startswith(f"{len(planned)} units done, 0 failed, 0 left"), result.stderr
    assert {unit.stage for unit in planned} == set(units.STAGES) - {"bench", "sweep", "requests"}

    (folder,) = (path.parent for path in tmp_path.glob("out/*/report.md"))
    files = {path.stem: json.loads(path.read_bytes()) for path in folder.glob("*.json")}
    assert {name: content["format"] for name, content in files.items()} == dict.fromkeys(
        ["units", "check", "table", "bench"], "tokensieve.rehearsal"
    )
    assert not [row for row in files["units"]["units"] if "error" in row["result"]]
    assert {e["kernel"].split(".")[0] for e in files["table"]["entries"]} == set(suite.algorithms())
    assert list(files["bench"]["algorithms"]) == suite.algorithms()
    for result in files["bench"]["algorithms"].values():
        for name in ("tokensieve", "torch.compile"):
            modes = [set(workload["timings"][name]) for workload in result["workloads"]]
            assert modes == [{"eager", "graph", "peak_bytes"}] * 2
        assert {goal["verdict"] for goal in result["workloads"][0]["goals"]} == {"not measured"}
    assert ElementTree.parse(folder / "check.xml").getroot().get("tests") == str(
        2 * len(ALGORITHMS)
    )
    assert "nothing here is measured" in (folder / "report.md").read_text("utf-8")

    assert main(["bench", "--compare", str(folder / "bench.json")]) == 2
    with pytest.raises(ValueError, match=r"tokensieve\.rehearsal"):
        pages.bench_section(folder / "bench.json")
    assert main(["gpu-report", "--save", str(folder)]) == 2
    assert capsys.readouterr().err.count("got ['tokensieve.rehearsal', 1]") == 2


def misbehave(unit, target, rehearsal):
    actions = {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(7),
        "hangs": lambda: time.sleep(99),
    }
    actions.get(unit.name, int)()
    return {"outcome": {"algorithm": "a", "case": unit.name, "status": "pass", "detail": "fine"}}


@pytest.mark.long
def test_a_unit_that_raises_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "perform", misbehave)
    names = "raises", "crashes", "works", "hangs", "works too"
    todo = [Unit("parity", "a", name) for name in names]
    ledger, on_disk = Ledger(tmp_path, ENVIRONMENT, rehearsal=False), []

    def progress(_):
        on_disk.append(len(json.loads((ledger.folder / "units.json").read_bytes())["units"]))
        # A limit includes the start of a process, so only the one that hangs gets a short one.
        monkeypatch.setattr(stages, "UNIT_SECONDS", 1 if len(on_disk) == 3 else 200)

    assert stages.Runner(MACHINE, ledger, progress, math.inf).run(todo) == []
    assert on_disk == [1, 2, 3, 4, 5]
    assert Ledger(tmp_path, {**ENVIRONMENT, "triton": "9.0"}, rehearsal=False).done == {}
    assert list(Ledger(tmp_path, ENVIRONMENT, rehearsal=False).failures().values()) == [
        "ZeroDivisionError: division by zero",
        "the process died with exit code 7",
        "no result in 1 s",
    ]


def test_a_stage_ends_on_time_and_blames_no_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "perform", misbehave)
    todo = [Unit("parity", "a", name) for name in ("hangs", "works")]
    ledger, start = Ledger(tmp_path, ENVIRONMENT, rehearsal=False), time.monotonic()
    assert stages.Runner(MACHINE, ledger, print, start + 0.5).run(todo) == todo
    assert (ledger.done, time.monotonic() - start < 5) == ({}, True)
    assert stages.STAGE_SECONDS < 9 * 60


@pytest.mark.interpreter
@pytest.mark.long
def test_tuning_in_turns_gets_there_and_only_then_is_a_workload_timed_again(tmp_path, monkeypatch):
    class SmallerIsFaster(Rehearsal):
        def graph(self, call, inputs, reset, seconds=None):
            (site,) = tuner.sites(lambda: call(*inputs[0]))
            return {"median_us": max(site.tunable(*site.key)["num_warps"], 2)}

    monkeypatch.setenv("TOKENSIEVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(units, "_meter", lambda _: SmallerIsFaster())
    monkeypatch.setattr(units, "TURN_SECONDS", 0)
    (tune,) = units.plan(["ref2va"], True, ["tune"])
    retime = tune._replace(stage="retime")
    assert units.perform(retime, None, True) == {"timings": {}}
    monkeypatch.setattr(TUNABLES["ref2va.rows"], "_configs", {})
    turns = next(n for n in range(30) if "paused" not in units.perform(tune, None, True))
    assert turns > 2
    assert units.perform(retime, None, True)["timings"]["tokensieve"]["graph"] == {"median_us": 2}


def test_a_case_that_is_skipped_for_lack_of_memory_is_an_error(monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("Tried to allocate 8 GiB")

    definition = replace(suite.load("evs"), cases=[suite.Case("large", too_large, needs_gpu=True)])
    monkeypatch.setattr(suite, "load", lambda _: definition)
    monkeypatch.setattr(units, "_meter", lambda _: SimpleNamespace(device=torch.device("cuda")))
    result = units.perform(Unit("parity", "evs", "large"), None, False)
    assert result["outcome"]["status"] == "skip"
    assert result["error"].startswith("OutOfMemoryError: it was skipped")


def test_candidates_are_compiled_ahead(compiler):
    unit = Unit("candidates", "ref2va", "pixels 1×768×1344 uint8")
    results = [
        compiler(units.perform, unit._replace(share=share), units.TARGETS["sm_90"], False)
        for share in range(units.SHARES)
    ]
    first = compiler(units.perform, unit._replace(stage="compile"), units.TARGETS["sm_90"], False)
    assert (first["configs"], sum(result["configs"] for result in results)) == (1, 4)


def test_all_that_is_published_was_measured_where_it_says():
    for path in (ROOT / "autotune/tables").glob("*.json"):
        table = results_file.load(path, store.FORMAT)
        assert {entry["gpu"] for entry in table["entries"]} == {table["environment"]["gpu"]}
    for path in results_file.FOLDER.glob("*.json"):
        results = results_file.load(path, "tokensieve.bench")
        for result in results["algorithms"].values():
            timings = [t for workload in result["workloads"] for t in workload["timings"].values()]
            assert all(t["eager"].get("samples", 1) > 0 for t in timings if "eager" in t)
            assert any("graph" in t for t in timings) == bool(results["environment"]["gpu"])


@pytest.mark.interpreter
def test_without_a_gpu_it_says_so(capsys):
    assert main(["gpu-report"]) == 2
    assert "no GPU; --rehearse" in capsys.readouterr().err
