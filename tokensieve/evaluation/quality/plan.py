"""Choose the questions that `tokensieve quality` answers and times, and check their media."""

import argparse
from collections import defaultdict
from functools import cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from tokensieve._console import CommandError
from tokensieve.evaluation.media import photo, video
from tokensieve.evaluation.quality import drawing, generated, questions, storage
from tokensieve.evaluation.quality.questions import Question
from tokensieve.evaluation.quality.summary import Json

ASKED_IN_A_GROUP, TIMED_IN_A_GROUP = 36, 3


class Planned(NamedTuple):
    question: Question
    is_video: bool
    source: str
    """The SHA-256 of the medium's file, or the seed that it is drawn from."""

    @property
    def group(self) -> str:
        return self.question.group or ("videos" if self.is_video else "images")

    def describe(self) -> Json:
        """Return the keys that a record begins with. A later run knows the question by them."""
        return {
            "media": self.question.media.name,
            "source": self.source,
            "is_video": self.is_video,
            "group": self.group,
            "kind": self.question.kind,
            "question": self.question.text,
            "right_answers": list(self.question.answers),
            "wrong_answers": list(self.question.wrong),
        }


def from_file(arguments: argparse.Namespace) -> list[Planned]:
    """Read `--data`, and open each medium once, so that no bad line shows up hours later."""

    @cache
    def examined(path: Path) -> tuple[bool, str]:
        is_video = isinstance(photo.read(path) or video.preview(path, arguments.frames), video.Clip)
        return is_video, storage.digest(path)

    try:
        asked = questions.read(arguments.data)
    except OSError as error:
        raise CommandError(f"cannot read {arguments.data}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"{arguments.data}: {error}") from error
    storage.require_apart([arguments.json, arguments.plot], {x.media for x in asked})
    plan, groups = list[Planned](), dict[str, bool]()
    for question in asked[: arguments.pairs]:
        try:
            plan.append(planned := Planned(question, *examined(question.media)))
            if groups.setdefault(planned.group, planned.is_video) != planned.is_video:
                raise CommandError(f"the group {planned.group!r} has both images and videos")
        except CommandError as error:
            raise CommandError(f"{arguments.data}: line {question.line}: {error}") from error
    return plan


def from_seed(arguments: argparse.Namespace, folder: Path, with_video: bool) -> list[Planned]:
    if not drawing.FEWEST_FRAMES <= arguments.frames <= video.MOST_FRAMES:
        raise CommandError(
            f"--frames must be from {drawing.FEWEST_FRAMES} to {video.MOST_FRAMES} for the "
            f"generated questions, got {arguments.frames}"
        )
    named = [generated.ON_THE_CLIP] if arguments.clip else arguments.group or []
    if unknown := [name for name in named if name not in generated.GROUPS]:
        names = ", ".join(map(repr, generated.GROUPS))
        raise CommandError(f"--group must be among {names}, got {unknown[0]!r}")
    if not with_video and set(named) - set(generated.IMAGE_GROUPS):
        option = "--clip" if arguments.clip else "a --group of videos"
        raise CommandError(
            f"{option} needs a model that takes video, and {arguments.model} does not"
        )
    wanted = set(named or (generated.GROUPS if with_video else generated.IMAGE_GROUPS))
    usual = ASKED_IN_A_GROUP * len(wanted)
    asked = generated.questions(folder, arguments.seed, arguments.frames)
    return [
        Planned(question, question.group in generated.VIDEO_GROUPS, f"seed {arguments.seed}")
        for question in islice((x for x in asked if x.group in wanted), arguments.pairs or usual)
    ]


def to_time(plan: list[Planned], count: int | None) -> list[Planned]:
    """Take questions on different media from each group in turn."""
    groups = defaultdict[str, dict[Path, Planned]](dict)
    for planned in plan:
        groups[planned.group].setdefault(planned.question.media, planned)
    turns = zip_longest(*(media.values() for media in groups.values()))
    chosen = islice(turns, TIMED_IN_A_GROUP if count is None else None)
    return [planned for turn in chosen for planned in turn if planned][:count]
