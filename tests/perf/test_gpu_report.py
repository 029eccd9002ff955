"""The GPU report's whole control flow, on a CPU."""

import json
import os
import time
from xml.etree import ElementTree

import pytest
import torch

from tests.helpers import ROOT, python
from tokensieve.autotune import Gpu, store
from tokensieve.cli import main
from tokensieve.kernels.ref2va._pixels import pixels_config
from tokensieve.perf.gpu_report import stages, units
from tokensieve.perf.gpu_report.ledger import Ledger, save
from tokensieve.perf.gpu_report.units import Machine, Unit
from tokensieve.perf.harness import results_file, suite
from tokensieve.perf.output import pages

ENVIRONMENT = {**results_file.new("bench", torch.device("cpu"))["environment"], "gpu": "Some GPU"}
MACHINE = Machine(ENVIRONMENT, None, 0)

BARE = """
import sys
for extra in "PIL av diffusers matplotlib pyarrow pytest torchvision transformers".split():
    sys.modules[extra] = None
"""


@pytest.mark.interpreter
def test_a_rehearsal_runs_every_stage_with_no_extra_and_is_never_a_result(tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    command = "-m", "tokensieve", "gpu-report", "--rehearse", "--out", tmp_path / "out"
    first = python(*command, "unmask", "--stage", "parity", PYTHONPATH=str(tmp_path))
    cut_short = python(*command, "--minutes", "0.001", PYTHONPATH=str(tmp_path))
    assert (cut_short.returncode, "0 failed, 29 left" in cut_short.stdout) == (3, True)
    rest = python(*command, PYTHONPATH=str(tmp_path))
    assert first.stdout.startswith("1 units done, 0 failed, 0 left"), first.stderr
    assert rest.stdout.startswith("30 units done, 0 failed, 0 left"), rest.stderr
    assert ("parity unmask" in rest.stderr, rest.returncode) == (False, 0)

    (folder,) = (path.parent for path in tmp_path.glob("out/*/report.md"))
    files = {path.stem: json.loads(path.read_bytes()) for path in folder.glob("*.json")}
    assert {name: content["format"] for name, content in files.items()} == dict.fromkeys(
        ["units", "check", "table", "bench"], "tokensieve.rehearsal"
    )
    assert {e["kernel"].split(".")[0] for e in files["table"]["entries"]} == set(suite.algorithms())
    assert list(files["bench"]["algorithms"]) == suite.algorithms()
    for result in files["bench"]["algorithms"].values():
        assert [set(w["timings"]["torch.compile"]) for w in result["workloads"]] == [
            {"eager", "graph", "peak_bytes"}
        ] * 2
        assert {goal["verdict"] for goal in result["workloads"][0]["goals"]} == {"not measured"}
    assert ElementTree.parse(folder / "check.xml").getroot().get("tests") == "10"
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


def test_a_unit_that_raises_crashes_or_hangs_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "perform", misbehave)
    monkeypatch.setattr(stages, "UNIT_SECONDS", 12)
    todo = [Unit("parity", "a", name) for name in ("raises", "crashes", "hangs", "works")]
    ledger, on_disk = Ledger(tmp_path, ENVIRONMENT, rehearsal=False), []

    def progress(_):
        on_disk.append(len(json.loads((ledger.folder / "check.json").read_bytes())["cases"]))

    assert stages.run(todo, MACHINE, ledger, progress, rehearsal=False) == []
    assert on_disk == [1, 2, 3, 4]
    assert list(Ledger(tmp_path, ENVIRONMENT, rehearsal=False).failures().values()) == [
        "ZeroDivisionError: division by zero",
        "the process died with exit code 7",
        "no result in 12 s",
    ]


def test_a_stage_ends_on_time_and_blames_no_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "perform", misbehave)
    todo = [Unit("parity", "a", name) for name in ("hangs", "works")]
    ledger, start = Ledger(tmp_path, ENVIRONMENT, rehearsal=False), time.monotonic()
    assert stages.run(todo, MACHINE, ledger, print, rehearsal=False, seconds=0.5) == todo
    assert (ledger.done, time.monotonic() - start < 5) == ({}, True)
    assert stages.STAGE_SECONDS < 9 * 60


def test_only_a_checked_report_is_saved_and_it_lists_every_goal(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENSIEVE_CACHE_DIR", str(tmp_path))
    place = pixels_config.place((Gpu("Some GPU", 1, 1), torch.uint8, 64))
    current, old = (store.Entry(x, "default", {}, 1, 1) for x in (place, place._replace(source="")))
    store.save(current), store.save(old)
    first, second, *_ = (workload.name for workload in suite.load("ref2va").workloads)
    ledger = Ledger(tmp_path, ENVIRONMENT, rehearsal=False)
    folders = ledger.folder, tmp_path / "results", tmp_path / "tables"
    heading = {"original": "x", "copy_bandwidth": 1}
    ledger.record(Unit("bench", "ref2va", first), {"heading": heading})
    ledger.record(Unit("bench", "ref2va", second), {"error": "ParityError: off"})
    for unit in (u for stage in units.CHECKS for u in units.plan(stage, ["ref2va"], False)):
        with pytest.raises(ValueError, match="until every check has passed"):
            save(*folders)
        ledger.record(unit, misbehave(unit, None, False))
    with pytest.raises(ValueError, match="while a result is wrong"):
        save(*folders)

    ledger.record(Unit("bench", "ref2va", second), {"error": "OutOfMemoryError: no room"})
    times, table = save(*folders)
    assert (times.name, store._read(table)) == ("some-gpu.json", [current])
    page = pages.bench_section(times)
    verdicts = [line.split("|")[-2].strip() for line in page.splitlines() if "| Hopper" in line]
    assert (verdicts, "no room" in page) == (["not measured"] * 2, True)
    assert Ledger(tmp_path, {**ENVIRONMENT, "triton": "9.0"}, rehearsal=False).done == {}


def test_the_real_plan_covers_every_case_and_workload_once():
    for algorithm in suite.algorithms():
        definition = suite.load(algorithm)
        names = {s: [unit.name for unit in units.plan(s, [algorithm], False)] for s in units.STAGES}
        assert sorted(names["parity"] + names["graphs"]) == sorted(
            {c.name for c in definition.cases}
        )
        workloads = sorted(workload.name for workload in definition.with_sweep())
        assert sorted(names["bench"] + names["sweep"]) == sorted(set(names["compile"])) == workloads
        assert (len(names["graphs"]), len(names["sweep"])) == (2, 4)
        assert definition.named(names["bench"][0]).goals


def test_candidates_are_compiled_ahead(compiler):
    unit = Unit("compile", "ref2va", "pixels 1×768×1344 uint8")
    results = [
        compiler(units.perform, unit._replace(share=share), units.TARGETS["sm_90"], False)
        for share in range(units.SHARES)
    ]
    assert sum(result["configs"] for result in results) == 5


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
