"""Results files of version 1, which have distances and no right answers, still open whole."""

import json
from pathlib import Path

from tokensieve.cli import main

FILE = Path(__file__).with_name("quality-v1.json")


def test_the_command_shows_every_stored_value(capsys):
    assert main(["quality", "--show", str(FILE)]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [{cell.strip() for cell in line.split("|")} for line in lines]
    pairs = json.loads(FILE.read_text("utf-8"))["pairs"]
    records = [*(x for pair in pairs for x in pair.pop("variants")), *pairs]
    assert len(records) == 12
    for record in records:
        cells = {f"{x:.6g}" if isinstance(x, float) else str(x) for x in record.values()}
        assert any(cells <= row for row in rows), record


def test_there_is_no_plot_of_them(tmp_path, capsys):
    plot = tmp_path / "plot.png"
    assert main(["quality", "--show", str(FILE), "--plot", str(plot)]) == 2
    assert "nothing to plot" in capsys.readouterr().err
    assert not plot.exists()
