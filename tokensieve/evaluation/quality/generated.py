"""The built-in questions. They are about media that we draw, so every answer is known.

The wording is one that SmolVLM2-256M answers well above chance. It cannot tell which card comes
"first" or "second", for example, but it can tell which one is at the end.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from random import Random

from tokensieve.evaluation.quality import drawing
from tokensieve.evaluation.quality.questions import Question

ON_THE_CLIP, FORMS = "moving camera", "forms"
SCENES = {
    "still camera": drawing.still_camera,
    ON_THE_CLIP: drawing.moving_camera,
    "screen recording": drawing.screen_recording,
}
EDITED = EDITED_SCREEN, EDITED_SIGN = "edited screen", "edited sign"
VIDEO_GROUPS = (*SCENES, *EDITED)
GROUPS = (*VIDEO_GROUPS, FORMS)
EVENT, ORDER, FIELD = "brief event", "order of events", "field of a form"
CHANGED, VANISHED = "changed value", "vanished text"
WORD = "Which English word is written in capital letters? Answer with one word."
NUMBER = "What three-digit number is shown? Answer briefly."
LAST = "What text is shown at the end of the video? Answer briefly."
LAST_NUMBER = "What number is shown at the end of the video? Answer with the number."


def questions(folder: Path, seed: int, frames: int) -> Iterator[Question]:
    """Yield questions without end: three of each group in turn.

    A medium is written into `folder` only when its question's `draw` is called.
    """
    seeds = count(seed << 32)
    edits = {group: _about_edits(folder, group, seed, frames) for group in EDITED}
    for number in count(1):
        # A round takes three seeds, so the word and the number take turns to come first.
        for group, own in zip(SCENES, seeds, strict=False):
            yield from _about_a_clip(folder / f"{group} {number}.mp4", group, own, frames)
        yield from _about_a_form(folder / f"form {number}.jpg", own)
        for about_edits in edits.values():
            yield from islice(about_edits, 3)


def _about_a_clip(path: Path, group: str, seed: int, frames: int) -> Iterator[Question]:
    draw = partial(drawing.clip, path, SCENES[group], seed, frames)
    word, number = drawing.cards(seed, frames)
    first, last = sorted([word, number])
    yield Question(path, WORD, (word.text,), (), group, EVENT, draw=draw)
    yield Question(path, NUMBER, (number.text,), (), group, EVENT, draw=draw)
    yield Question(path, LAST, (last.text,), (first.text,), group, ORDER, draw=draw)


def _about_edits(folder: Path, group: str, seed: int, frames: int) -> Iterator[Question]:
    """Ask what a panel shows in the end. A model that reads a stale frame names the old text."""
    is_filmed = group == EDITED_SIGN
    for number, own in enumerate(count((2 * seed + is_filmed) << 32), 1):
        path, edit = folder / f"{group} {number}.mp4", drawing.edit(own)
        text, kind = (LAST_NUMBER, CHANGED) if edit.in_place else (LAST, VANISHED)
        draw = partial(drawing.edited_clip, path, is_filmed, own, frames)
        yield Question(path, text, (edit.new,), (edit.old,), group, kind, draw=draw)


def _about_a_form(path: Path, seed: int) -> Iterator[Question]:
    draw = partial(drawing.form, path, seed)
    for name, value in Random(seed).sample([*drawing.fields(seed).items()], 3):
        text = f"What is the {name} on the form? Answer briefly."
        yield Question(path, text, (value,), (), FORMS, FIELD, draw=draw)
