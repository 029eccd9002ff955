"""What the commands print stays text, on any stream."""

import io
import sys

import pytest

from tests.helpers import ROOT
from tokensieve._console import say, show
from tokensieve.cli import main


def stdout_in(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, newline=""))
    return sys.stdout.buffer


@pytest.mark.parametrize(("encoding", "times"), [("cp1252", "×"), ("cp437", r"\xd7")])
def test_a_character_that_a_code_page_lacks_is_escaped(monkeypatch, encoding, times):
    written = stdout_in(encoding, monkeypatch)
    show("2× → 猫")
    assert written.getvalue().decode(encoding) == f"2{times} \\u2192 \\u732b\n"


@pytest.mark.parametrize(
    "command", ["", *["check", "bench", "tune", "gpu-report", "prune", "quality", "vendor"]]
)
def test_the_help_fits_every_code_page(monkeypatch, command):
    stdout_in("ascii", monkeypatch)
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])


def test_no_control_character_reaches_the_terminal(capsys):
    say("one\x1b[2J\rtwo\nthree")
    assert main(["quality", "--show", "a\nb\x07.json"]) == 2
    first, second, error = capsys.readouterr().err.splitlines()
    assert (first, second) == ("one [2J two", "three")
    assert error.startswith("tokensieve: cannot read a b .json")


def test_no_message_assumes_a_checkout():
    files = [x for folder in ("tokensieve", "perf") for x in (ROOT / folder).rglob("*.py")]
    assert files
    assert not [file for file in files if '".[' in file.read_text("utf-8")]
