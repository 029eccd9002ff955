import dataclasses
import json
import os
import sys
from xml.etree import ElementTree

import pytest
import torch
import triton

from tests.helpers import python
from tokensieve.cli import _common, main
from tokensieve.kernels import _plans
from tokensieve.perf.harness import check
from tokensieve.perf.harness.suite import Case
from tokensieve.perf.suites import vidcom2


@pytest.mark.long
def test_without_a_gpu_it_interprets_and_says_so(tmp_path):
    result = python("-m", "tokensieve", "check", "vidcom2", "--json", tmp_path / "out.json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "interpreter" in result.stderr
    assert "real tokens, bfloat16" in result.stdout

    saved = json.loads((tmp_path / "out.json").read_text("utf-8"))
    assert (saved["format"], saved["version"], saved["passed"]) == ("tokensieve.check", 1, True)
    assert saved["environment"]["gpu"] is None
    statuses = {case["case"]: case["status"] for case in saved["cases"]}
    assert (statuses["all tokens tied"], statuses["side stream"]) == ("pass", "skip")


@pytest.mark.long
@pytest.mark.parametrize("command", ["check", "bench"])
def test_require_gpu_fails_without_one(command):
    result = python("-m", "tokensieve", command, "--require-gpu")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "tokensieve: --require-gpu was given, and PyTorch finds no GPU\n"


def test_a_failure_sets_the_exit_code_and_spares_the_other_cases(monkeypatch, capsys, tmp_path):
    cases = [Case("crashes", lambda *_: str(1 / 0)), Case("works", lambda *_: "fine")]
    monkeypatch.setattr(vidcom2, "SUITE", dataclasses.replace(vidcom2.SUITE, cases=cases))
    assert main(["check", "vidcom2", "--json", str(tmp_path / "out.json")]) == 1
    output = capsys.readouterr().out
    assert "ZeroDivisionError" in output
    assert "1 passed, 1 failed" in output
    assert json.loads((tmp_path / "out.json").read_text("utf-8"))["passed"] is False
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


@pytest.mark.parametrize(
    ("size", "status"), [({"needs_gpu": True}, "skip"), ({"slow": True}, "skip"), ({}, "FAIL")]
)
def test_only_a_large_case_may_find_no_room_on_the_gpu(size, status):
    def run(*_):
        raise torch.OutOfMemoryError("Tried to allocate 8 GiB")

    outcome = check.run_case("evs", Case("large", run, **size), torch.device("cuda"))
    assert outcome.status == status
    assert outcome.detail.endswith("Tried to allocate 8 GiB")


def test_the_output_says_why_plans_are_off_and_where_it_ran(monkeypatch, capsys, tmp_path):
    cases = [Case("works", lambda *_: "fine")]
    monkeypatch.setattr(vidcom2, "SUITE", dataclasses.replace(vidcom2.SUITE, cases=cases))
    monkeypatch.setattr(_plans, "_cache", _plans._Cache())
    monkeypatch.setenv("TOKENSIEVE_PLANS", "0")
    assert main(["check", "vidcom2", "--junit", str(tmp_path / "out.xml")]) == 0
    assert "Launch plans are off: TOKENSIEVE_PLANS is 0." in capsys.readouterr().err
    found = ElementTree.parse(tmp_path / "out.xml").iterfind("testsuite/properties/property")
    assert {each.get("name"): each.get("value") for each in found}.items() >= {
        ("gpu", torch.cuda.get_device_name() if torch.cuda.is_available() else "none"),
        ("torch", torch.__version__),
        ("triton", triton.__version__),
        ("plans", "off: TOKENSIEVE_PLANS is 0"),
    }


@pytest.mark.parametrize(
    ("gpu", "version", "said"),
    [("H100", "3", "on"), (None, "3", "off: there is no GPU"), ("H100", None, "off: Triton is")],
)
def test_plans_are_called_on_only_where_they_can_launch(monkeypatch, capsys, gpu, version, said):
    monkeypatch.setattr(_plans, "why_off", lambda: None)
    _common.report_plans({"environment": {"gpu": gpu, "triton": version}})
    assert capsys.readouterr().err.startswith(f"Launch plans are {said}")


def test_a_reader_that_has_gone_loses_no_result(monkeypatch, tmp_path):
    cases = [Case("crashes", lambda *_: str(1 / 0))]
    monkeypatch.setattr(vidcom2, "SUITE", dataclasses.replace(vidcom2.SUITE, cases=cases))
    files = "--json", str(tmp_path / "out.json"), "--junit", str(tmp_path / "out.xml")
    reader, writer = os.pipe()
    os.close(reader)
    with open(os.dup(writer), "w") as out, open(writer, "w") as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out), patch.setattr(sys, "stderr", err)
        assert main(["check", "vidcom2", *files]) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "out.xml"]


def test_one_file_for_json_and_junit_is_refused(tmp_path, capsys):
    (tmp_path / "link").symlink_to("out")
    assert main(["check", "--json", str(tmp_path / "out"), "--junit", str(tmp_path / "link")]) == 2
    assert "--json and --junit are the same file" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vidcom3"], "unknown algorithm 'vidcom3'; choose from"),
        (["--json", "no/such/folder.json"], "cannot write no/such/folder.json"),
        (["--json", "."], "not a regular file"),
    ],
)
def test_bad_arguments_get_one_line(capsys, command, arguments, message):
    assert main([command, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
