"""No record is lost, however a run ends, and the files of earlier runs go on."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokensieve._console import CommandError
from tokensieve.evaluation.quality import progress, storage
from tokensieve.evaluation.quality.progress import ANSWERS, TIMES, Progress
from tokensieve.perf.harness import results_file

# It was stopped after two of its answers and one of its times, which are not in pairs.
UNFINISHED = Path(__file__).with_name("quality-v2.json")
OLD = json.loads(UNFINISHED.read_text("utf-8"))
HEADER = {key: OLD[key] for key in ("format", "version", "environment", "model", "transformers")}
HEADER["run"] = OLD["run"] | {"reuse_tolerance": "inf", "settings": None}
MEASURED = {"variants": OLD["pairs"][0]["variants"][:2]}


def described(record):
    return {key: record[key] for key in progress._IDENTITY}


def run_of(file, count):
    planned = [described(OLD["pairs"][0]) | {"question": str(n)} for n in range(count)]
    return Progress(file, HEADER, {ANSWERS: planned, TIMES: []}, overwrite=False)


def test_an_unfinished_run_of_version_2_goes_on_and_is_scored_by_todays_rule(tmp_path):
    old = json.loads(UNFINISHED.read_text("utf-8"))
    old["pairs"][0]["variants"][0]["right"] ^= True
    (file := tmp_path / "out.json").write_text(json.dumps(old), "utf-8")
    planned = {part: [*map(described, OLD[part])] for part in progress.PARTS}
    planned[ANSWERS].append(planned[ANSWERS][0] | {"question": "And now?"})
    run = Progress(file, HEADER, planned, overwrite=False)
    assert (run.missing(ANSWERS), run.missing(TIMES), run.missing(TIMES, 1)) == ([2], [], [0])
    run.add(ANSWERS, 2, MEASURED)
    results = progress.stored(file)
    assert (results["pairs"][:2], results["times"]) == (OLD["pairs"], OLD["times"])
    assert results["finished"]

    spreading = HEADER | {"run": HEADER["run"] | {"reuse_tolerance": "0.4"}}
    with pytest.raises(CommandError, match="differs in its reuse_tolerance"):
        Progress(UNFINISHED, spreading, planned, overwrite=False)


@pytest.mark.parametrize("file", [UNFINISHED, *results_file.FOLDER.glob("quality/*.json")], ids=str)
def test_a_stored_file_opens_whole(file):
    assert progress.stored(file) == json.loads(file.read_text("utf-8"))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 3), st.booleans()), max_size=4))
def test_no_record_is_lost_when_runs_of_any_length_are_killed(runs):
    with tempfile.TemporaryDirectory() as folder:
        file, done = Path(folder, "out.json"), set()
        for count, steps, is_killed in runs:
            run = run_of(file, count)
            for place in (places := run.missing(ANSWERS)[:steps]):
                run.add(ANSWERS, place, MEASURED)
                done.add(place)
            if not is_killed:
                run.save()
            elif places:
                with storage.journal_of(file).open("a") as journal:
                    journal.write(json.dumps(HEADER)[:40])
        run = run_of(file, 6)
        assert set(run.missing(ANSWERS)) == set(range(6)) - done
        run.save()
        assert [*Path(folder).iterdir()] == [file]
        assert len(progress.stored(file)["pairs"]) == len(done)


def test_a_run_that_goes_on_can_be_shown_and_loses_nothing_to_another(tmp_path):
    file = tmp_path / "out.json"
    one, other = run_of(file, 5), run_of(file, 5)
    for place, run in enumerate([one, one, other, other, one]):
        run.add(ANSWERS, place, MEASURED)
        assert len(progress.stored(file)["pairs"]) == place + 1
    other.save()
    one.save()
    assert progress.stored(file)["finished"]


def test_the_file_is_written_twice_and_each_record_takes_one_line(tmp_path, monkeypatch):
    saved, save = [], storage.save
    monkeypatch.setattr(storage, "save", lambda *x: saved.append(len(x[1]["pairs"])) or save(*x))
    run = run_of(file := tmp_path / "out.json", 100)
    for place in range(100):
        run.add(ANSWERS, place, MEASURED)
    lines = storage.journal_of(file).read_text().splitlines()
    assert [len(json.loads(line)["pairs"]) for line in lines] == [1] * 99
    run.save()
    assert saved == [1, 100]


def test_a_damaged_journal_is_left_alone(tmp_path):
    storage.journal_of(file := tmp_path / "out.json").write_text("My notes.\n")
    with pytest.raises(CommandError, match=r"out.json.journal is damaged"):
        run_of(file, 1)
