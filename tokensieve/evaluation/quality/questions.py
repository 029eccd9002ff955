"""Questions about media, and the JSON Lines file that users write them in."""

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tokensieve.evaluation.quality import scoring

KEYS = ("media", "question", "answer", "wrong", "group", "kind", "id")


class Question(NamedTuple):
    media: Path
    text: str
    answers: tuple[str, ...] = ()
    """The replies that count as right. There are none if the answer is not known."""
    wrong: tuple[str, ...] = ()
    """A reply that names one of these before a right answer is wrong."""
    group: str | None = None
    """The kind of input. Each group gets a table and a verdict of its own."""
    kind: str | None = None
    """The kind of question. Right answers are also counted for each kind."""
    line: int | None = None
    """The line of the user's file."""
    draw: Callable[[], None] | None = None
    """For a generated question, the function that writes `media`."""

    def is_right(self, reply: str) -> bool | None:
        """Score `reply`, or return None if no answer is known."""
        return scoring.is_right(reply, self.answers, self.wrong) if self.answers else None


def read(path: Path) -> list[Question]:
    """Read a JSON Lines file. A bad line raises a ValueError that names it."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise ValueError(f"line {line}: the file must be saved as UTF-8 or UTF-16") from error
    questions, labels = [], dict[str, str]()
    for number, row in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            if row.strip():
                questions.append(_parsed(row, number, path.parent, labels))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from error
    if not questions:
        raise ValueError("the file has no questions")
    return questions


def _parsed(row: str, line: int, folder: Path, labels: dict[str, str]) -> Question:
    try:  # Numbers stay as they were typed, so that an answer of 1.50 does not become 1.5.
        found = json.loads(row, object_pairs_hook=_distinct, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"each line must be one JSON object ({error.msg}: column {error.colno})"
        ) from error
    if not isinstance(found, dict):
        raise ValueError('each line must be one JSON object, with "media" and "question"')
    if unknown := [key for key in found if key not in KEYS]:
        raise ValueError(f"{unknown[0]!r} is not a key. The keys are {', '.join(KEYS)}")
    media, text = (_text(key, found.get(key)) for key in ("media", "question"))
    answers, wrong = (_phrases(key, found.get(key)) for key in ("answer", "wrong"))
    group, kind = (_label(key, found.get(key), labels) for key in ("group", "kind"))
    if wrong and not answers:
        raise ValueError('"wrong" needs an "answer"')
    if both := [x for x in wrong if scoring.words(x) in map(scoring.words, answers)]:
        raise ValueError(f'{both[0]!r} is in both "answer" and "wrong"')
    return Question(folder / media, text, answers, wrong, group, kind, line)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is given twice")
    return dict(pairs)


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        got = "nothing" if value is None else json.dumps(value)
        raise ValueError(f'"{key}" must be text that is not empty, got {got}')
    if value.encode(errors="replace").decode() != value:
        raise ValueError(f'"{key}" has half of a surrogate pair')
    return value.strip()


def _label(key: str, value: object, labels: dict[str, str]) -> str | None:
    """Return a label as the file first spelled it, so that "Dock." joins the group "dock"."""
    if value is None:
        return None
    label = _text(key, value)
    return labels.setdefault(" ".join(scoring.folded(label).rstrip(".").split()), label)


def _phrases(key: str, value: object) -> tuple[str, ...]:
    given = [] if value is None else value if isinstance(value, list) else [value]
    phrases = tuple(_text(key, phrase) for phrase in given)
    if wordless := [phrase for phrase in phrases if not scoring.words(phrase).strip()]:
        raise ValueError(f'"{key}" must have a word or a number, got {wordless[0]!r}')
    return phrases
