"""The user's file of questions, and the generated questions."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tokensieve import patch_reuse
from tokensieve.evaluation.media import video
from tokensieve.evaluation.quality import drawing, generated, questions
from tokensieve.evaluation.quality.questions import Question
from tokensieve.perf.harness import results_file

GOOD = '{"media": "a.jpg", "question": "Où?", "answer": "Zürich"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    price = '{"id": 7, "media": "/b.mp4", "question": "Price?", "answer": [1.50], "group": "x"}'
    file = tmp_path / "questions.jsonl"
    file.write_text(f"\n{GOOD}\n  \n{price}\n\n", encoding, newline=newline)
    assert questions.read(file) == [
        Question(tmp_path / "a.jpg", "Où?", ("Zürich",), line=2),
        Question(Path("/b.mp4"), "Price?", ("1.50",), group="x", line=4),
    ]


def test_a_group_is_one_however_its_name_is_typed(tmp_path):
    names = ["loading dock", "Loading\xa0Dock.", "yard"]
    lines = [json.dumps({"media": "a", "question": "?", "group": name}) for name in names]
    (tmp_path / "file").write_text("\n".join(lines), "utf-8")
    groups = [question.group for question in questions.read(tmp_path / "file")]
    assert groups == ["loading dock", "loading dock", "yard"]


@given(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), st.booleans())
def test_any_question_comes_back_as_it_was_written(tmp_path, text, escaped):
    file = tmp_path / "questions.jsonl"
    file.write_text(json.dumps({"media": "a", "question": text}, ensure_ascii=escaped), "utf-8")
    assert [question.text for question in questions.read(file)] == [text.strip()]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:-1], "must be one JSON object"),
        (GOOD + GOOD, "must be one JSON object"),
        (f"[{GOOD}]", "must be one JSON object"),
        (GOOD.replace("answer", "Answer"), "'Answer' is not a key"),
        (GOOD.replace("answer", "question"), "'question' is given twice"),
        ('{"media": "a.jpg"}', '"question" must be text that is not empty, got nothing'),
        (GOOD.replace('"Zürich"', "true"), '"answer" must be text that is not empty, got true'),
        (GOOD.replace('"Zürich"', "NaN"), "got NaN"),
        (GOOD.replace("Zürich", ""), '"answer" must be text that is not empty'),
        (GOOD.replace("Zürich", "?"), "must have a word or a number"),
        (GOOD.replace("Où", r"\ud83d"), "surrogate"),
        (GOOD.replace("answer", "wrong"), '"wrong" needs an "answer"'),
        (GOOD.replace("}", ', "wrong": "ZÜRICH"}'), "is in both"),
        (GOOD.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_line_is_named_and_blank_lines_count(tmp_path, line, message):
    file = tmp_path / "questions.jsonl"
    file.write_bytes(f"{GOOD}\n\n".encode() + (line if isinstance(line, bytes) else line.encode()))
    with pytest.raises(ValueError, match=f"^line 3: .*{message}"):
        questions.read(file)


def test_generated_questions_follow_the_seed_and_are_balanced():
    def asked(seed):
        return [x[:-1] for x in islice(generated.questions(Path(), seed, 6), 324)]

    assert asked(0) == asked(0) != asked(1)
    found = [Question(*x) for x in asked(0)]
    assert list(Counter(x.group for x in found).values()) == [36] * 9
    last = Counter((x.group, x.answers[0].isdigit()) for x in found if x.kind == generated.ORDER)
    assert list(last.values()) == [6] * 6
    edits = Counter((x.group, x.kind) for x in found if x.group in generated.EDITED)
    assert list(edits.values()) == [18] * 4
    assert not [x for x in found if x.is_right(x.text)]


@pytest.mark.parametrize(
    "file", sorted(results_file.FOLDER.glob("quality/*.json")), ids=lambda x: x.name
)
def test_the_published_results_are_of_todays_questions_and_rule(file):
    results = results_file.load(file, "tokensieve.quality")
    assert len(results["pairs"]) >= 100
    groups = {pair["group"] for pair in results["pairs"]}
    asked = (
        x for x in generated.questions(Path(), 0, results["run"]["frames"]) if x.group in groups
    )
    for pair, question in zip(results["pairs"], asked, strict=False):
        assert (pair["question"], *pair["right_answers"]) == (question.text, *question.answers)
        assert all(x["right"] == question.is_right(x["answer"]) for x in pair["variants"])


@given(st.integers(0, 2**40))
def test_eight_edits_in_a_row_have_both_kinds_at_every_size(seed):
    edits = [drawing.edit(seed + n) for n in range(8)]
    assert len({(x.in_place, x.size) for x in edits}) == 8
    assert all(x.old != x.new for x in edits)


@pytest.mark.parametrize("is_filmed", [False, True])
def test_an_edited_clip_changes_after_a_third_and_in_few_patches(monkeypatch, is_filmed):
    frames = []
    monkeypatch.setattr(drawing, "_write_clip", lambda _, drawn: frames.extend(drawn))
    drawing.edited_clip(Path(), is_filmed, seed=4, frames=6)
    pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    changed = patch_reuse.select(pixels, 10, patch_size=16).mask[1:].sum(1)
    assert changed.nonzero().tolist() == [[1]]
    assert changed.sum() < 20
    assert pixels[-1].equal(pixels[-2]) != is_filmed


@given(st.integers(0, 2**40), st.integers(drawing.FEWEST_FRAMES, 256))
def test_the_two_cards_are_in_frames_apart(seed, frames):
    first, last = sorted(card.frame for card in drawing.cards(seed, frames))
    assert 0 <= first < last - 1 < frames - 1


@pytest.mark.parametrize(
    ("group", "changed"),
    [("still camera", (0, 0.2)), ("moving camera", (0.7, 1)), ("screen recording", (0, 0.2))],
)
def test_a_decoded_clip_has_its_cards_where_the_answers_say(tmp_path, group, changed):
    drawing.clip(tmp_path / "clip.mp4", generated.SCENES[group], seed=3, frames=5)
    frames = video.read(tmp_path / "clip.mp4", 8).frames
    pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    white = (pixels.amin(1) > 250).sum((1, 2))
    with_a_card = (white > 15_000).nonzero()[:, 0].tolist()
    assert with_a_card == sorted(card.frame for card in drawing.cards(3, 5))
    computed = patch_reuse.select(pixels, 10, patch_size=16).mask[1:].float().mean()
    assert changed[0] < computed <= changed[1]
