"""The built-in questions. They are about media that we draw, so every answer is known.

The wording is one that SmolVLM2-256M answers well above chance. It cannot tell which card comes
"first" or "second", for example, but it can tell which one is at the end.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from random import Random

from tokensieve.evaluation.quality import drawing, stills
from tokensieve.evaluation.quality.questions import Question

ON_THE_CLIP, FORMS = "moving camera", "forms"
SCENES = {
    "still camera": drawing.still_camera,
    ON_THE_CLIP: drawing.moving_camera,
    "screen recording": drawing.screen_recording,
}
EDITED = EDITED_SCREEN, EDITED_SIGN = "edited screen", "edited sign"
VIDEO_GROUPS = (*SCENES, *EDITED)
PHOTOS, PAGES, CHARTS = "photos", "dense pages", "charts"
IMAGE_GROUPS = (FORMS, PHOTOS, PAGES, CHARTS)
GROUPS = (*VIDEO_GROUPS, *IMAGE_GROUPS)
EVENT, ORDER, FIELD = "brief event", "order of events", "field of a form"
CHANGED, VANISHED = "changed value", "vanished text"
SUBJECT, LABEL, OBJECT, COUNTING = "subject", "small print", "small object", "counting"
LINE, BAR = "line of a page", "bar of a chart"
WORD = "Which English word is written in capital letters? Answer with one word."
NUMBER = "What three-digit number is shown? Answer briefly."
LAST = "What text is shown at the end of the video? Answer briefly."
LAST_NUMBER = "What number is shown at the end of the video? Answer with the number."


def questions(folder: Path, seed: int, frames: int) -> Iterator[Question]:
    """Yield questions without end: three of each group in turn.

    A medium is written into `folder` only when its question's `draw` is called.
    """
    seeds = count(seed << 32)
    endless = [_about_edits(folder, group, seed, frames) for group in EDITED]
    for about in (_about_a_photo, _about_a_page, _about_a_chart):
        endless.append(
            chain.from_iterable(map(partial(about, folder), count(1), count(seed << 32)))
        )
    for number in count(1):
        # A round takes three seeds, so the word and the number take turns to come first.
        for group, own in zip(SCENES, seeds, strict=False):
            yield from _about_a_clip(folder / f"{group} {number}.mp4", group, own, frames)
        yield from _about_a_form(folder / f"form {number}.jpg", own)
        for asked in endless:
            yield from islice(asked, 3)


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


def _about_a_photo(folder: Path, number: int, seed: int) -> Iterator[Question]:
    path, drawn = folder / f"photo {number}.jpg", stills.details(seed)
    draw = partial(stills.busy_photo, path, seed)

    def ask(text: str, right: Sequence[str], kind: str, among: Sequence[str] = ()) -> Question:
        wrong = tuple(x for x in among if x not in right)
        return Question(path, text, tuple(right), wrong, PHOTOS, kind, draw=draw)

    for text, answers in stills.SUBJECTS[drawn.background].items():
        yield ask(f"{text} Answer briefly.", answers.split(), SUBJECT)
    yield ask(WORD, [drawn.word], LABEL)
    yield ask(NUMBER, [drawn.number], LABEL)
    text = "What colour is the small triangle? Answer with one word."
    yield ask(text, [drawn.colour], OBJECT, stills.COLOURS)
    text = "How many white stars are there? Answer with a number."
    yield ask(text, [str(drawn.stars), stills.COUNTS[drawn.stars - 2]], COUNTING)


def _about_a_page(folder: Path, number: int, seed: int) -> Iterator[Question]:
    path = folder / f"page {number}.jpg"
    draw = partial(stills.dense_page, path, seed)
    for name, value in Random(seed).sample([*drawing.fields(seed).items()], 6):
        text = f"What is the {name} on the page? Answer briefly."
        yield Question(path, text, (value,), (), PAGES, LINE, draw=draw)


def _about_a_chart(folder: Path, number: int, seed: int) -> Iterator[Question]:
    path, bars = folder / f"chart {number}.png", stills.bars(seed)
    draw, ranked = partial(stills.chart, path, seed), sorted(bars, key=bars.__getitem__)
    for label in Random(seed).sample([*bars], 4):
        text = f"What is the value of {label}? Answer with the number."
        yield Question(path, text, (str(bars[label]),), (), CHARTS, BAR, draw=draw)
    for word, label in (("lowest", ranked[0]), ("highest", ranked[-1])):
        text, others = f"Which country has the {word} sales? Answer briefly.", bars.keys() - {label}
        yield Question(path, text, (label,), tuple(sorted(others)), CHARTS, BAR, draw=draw)
