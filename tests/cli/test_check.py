import dataclasses
import json
import os
import sys

import pytest

from tests.helpers import python
from tokensieve.cli import main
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


def test_require_gpu_fails_without_one():
    result = python("-m", "tokensieve", "check", "--require-gpu")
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
