"""Carry out a run of `tokensieve quality`, and save its progress after each question."""

import argparse
import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from tokensieve._console import CommandError, say
from tokensieve.autotune import store
from tokensieve.evaluation.media import photo, video
from tokensieve.evaluation.quality import plan as planning
from tokensieve.evaluation.quality import settings, storage
from tokensieve.evaluation.quality.measuring import Examiner, pruning_of
from tokensieve.evaluation.quality.plan import Planned
from tokensieve.evaluation.quality.progress import ANSWERS, TIMES, Progress
from tokensieve.evaluation.quality.questions import Question
from tokensieve.evaluation.quality.settings import OwnMethods, Setting
from tokensieve.evaluation.quality.summary import Json
from tokensieve.evaluation.vlm import VisionLanguageModel, usual_dtype
from tokensieve.perf.harness import results_file


def measure(arguments: argparse.Namespace, own: OwnMethods, device: torch.device) -> Json:
    """Return the results, of which only those that an earlier run lacks are measured."""
    plan = planning.from_file(arguments) if arguments.data else []
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else usual_dtype(device)
    vlm = VisionLanguageModel(arguments.model, device, dtype)
    with tempfile.TemporaryDirectory(prefix="tokensieve-") as folder:
        plan = plan or planning.from_seed(arguments, Path(folder), vlm.takes_video)
        return _Run(arguments, own, vlm, _wanted(arguments, own, vlm.takes_video)).carry_out(plan)


@dataclass
class _Run:
    arguments: argparse.Namespace
    own: OwnMethods
    vlm: VisionLanguageModel
    wanted: dict[bool, list[Setting]]

    def carry_out(self, plan: list[Planned]) -> Json:
        arguments, header = self.arguments, self._header()
        plans = {ANSWERS: plan, TIMES: planning.to_time(plan, arguments.timed)}
        file = arguments.json or self._file_in_the_cache(header)
        described = {part: [planned.describe() for planned in plans[part]] for part in plans}
        progress = Progress(file, header, described, arguments.overwrite)
        if progress.has_records:
            say(f"Going on from {file}. Give --overwrite to measure everything again.")
        left = {
            ANSWERS: [] if arguments.only == "times" else progress.missing(ANSWERS),
            TIMES: [] if arguments.only == "answers" else progress.missing(TIMES, arguments.rounds),
        }
        self._require_askable([plans[part][place] for part in left for place in left[part]])

        def work(part: str, verb: str, task: Callable[[Examiner, int], Json]) -> None:
            for places in _by_medium(plans[part], left[part]):
                examiner = self._examiner(plans[part][places[0]])
                for place in places:
                    question = plans[part][place].question
                    say(f"{verb} {place + 1} of {len(plans[part])}: {question.media.name}")
                    try:
                        progress.add(part, place, task(examiner, place))
                    except (TypeError, ValueError) as error:  # A method or the processor refused.
                        raise CommandError(f"{self._name(question)}: {error}") from error

        def answer(examiner: Examiner, place: int) -> Json:
            return examiner.answer(plan[place].question, self._most_tokens)

        def time(examiner: Examiner, place: int) -> Json:
            planned = plans[TIMES][place]
            earlier = sum(x.group == planned.group for x in plans[TIMES][:place])
            return examiner.time(planned.question, arguments.rounds, earlier * arguments.rounds)

        try:
            work(ANSWERS, "Answering", answer)
            work(TIMES, "Timing", time)
        finally:
            if progress.has_records:
                progress.save()
        results = progress.results
        if not arguments.json and results["finished"]:
            file.unlink()
        return results

    @property
    def _most_tokens(self) -> int:
        return self.arguments.answer_tokens or (64 if self.arguments.data else 12)

    def _name(self, question: Question) -> str:
        line = question.line
        return f"{self.arguments.data}: line {line}" if line else question.media.name

    def _require_askable(self, plan: list[Planned]) -> None:
        """Check each prompt before the weights load. A group's generated media are of one size."""
        if not self.arguments.data:
            plan = planning.to_time(plan, len({planned.group for planned in plan}))
        for places in _by_medium(plan, range(len(plan))):
            asked = dict.fromkeys(plan[place].question for place in places)
            first = next(iter(asked))
            if first.draw:
                first.draw()
            media = photo.read(first.media) or video.preview(first.media, self.arguments.frames)
            for question in asked:
                try:
                    self.vlm.require_askable(media, question.text, self._most_tokens)
                except CommandError as error:
                    raise CommandError(f"{self._name(question)}: {error}") from error

    def _header(self) -> Json:
        arguments = self.arguments
        files = {text: Path(text.rpartition(":")[0]) for text in self.own}
        weights = Path(arguments.model).glob("*.safetensors")
        run = {
            "dtype": str(self.vlm.dtype).removeprefix("torch."),
            "answer_tokens": self._most_tokens,
            **{name: getattr(arguments, name) for name in ("frames", "q", "reuse", "threshold")},
            "reuse_tolerance": f"{arguments.reuse_tolerance:g}",  # JSON has no infinity.
            "merge": arguments.merge,
            "settings": arguments.setting and sorted(set(arguments.setting)),
            # A method that was edited, or a model that was trained on, must not reuse old answers.
            "methods": {text: storage.digest(file) for text, file in files.items()},
            "weights_modified": max((file.stat().st_mtime for file in weights), default=None),
        }
        versions = {"model": arguments.model, "transformers": transformers.__version__}
        return results_file.new("quality", self.vlm.device) | versions | {"run": run}

    def _file_in_the_cache(self, header: Json) -> Path:
        """Without `--json`, the progress is kept there until the run is finished."""
        asked = [
            str(getattr(self.arguments, x)) for x in ("data", "clip", "group", "seed", "pairs")
        ]
        identity = json.dumps([header["model"], header["run"], asked])
        folder = store.folder().parent / "quality"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CommandError(f"cannot write {folder}: {error.strerror}. Give --json") from error
        return folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"

    @cached_property
    def _settings(self) -> dict[bool, list[Setting]]:
        """The wanted settings that this model takes. Reading them loads its weights."""
        say(f"Loading {self.vlm.name}")
        return {is_video: [*filter(self._fits, listed)] for is_video, listed in self.wanted.items()}

    def _fits(self, setting: Setting) -> bool:
        try:
            pruning_of(setting).require_fit(self.vlm.model)
        except TypeError as error:
            say(f"Leaving out {setting.method}: {error}")
            return False
        return True

    def _examiner(self, planned: Planned) -> Examiner:
        question, vlm = planned.question, self.vlm
        if question.draw:
            question.draw()
        clip = cache(lambda count: video.read(question.media, count))
        picture = None if planned.is_video else photo.read(question.media)

        def process(text: str, share: float) -> dict[str, Any]:
            if not share:
                return vlm.process(None, text)
            if not planned.is_video:
                return vlm.process(picture, text, share)
            count = len(clip(self.arguments.frames).frames)
            return vlm.process(clip(math.ceil(count * share)), text)

        listed = self._settings[planned.is_video]
        return Examiner(vlm.model, vlm.decode, process, listed)


def _wanted(
    arguments: argparse.Namespace, own: OwnMethods, with_video: bool
) -> dict[bool, list[Setting]]:
    """Return the settings for videos under True, and those for images under False."""
    qs = list(dict.fromkeys(arguments.q))
    reuse = {"reuse": arguments.reuse, "reuse_tolerance": arguments.reuse_tolerance}
    wanted = {
        True: settings.for_videos(qs, reuse, arguments.merge, own) * with_video,
        False: settings.for_images(qs, arguments.threshold, arguments.merge, own),
    }
    if not (names := arguments.setting):
        return wanted
    known = dict.fromkeys(setting.method for listed in wanted.values() for setting in listed)
    if unknown := [name for name in names if name not in known]:
        raise CommandError(
            f"--setting must be among {', '.join(map(repr, known))}, got {unknown[0]!r}"
        )
    kept = {settings.UNPRUNED, settings.NO_PICTURE, *names}  # A verdict needs the first two.
    return {key: [x for x in listed if x.method in kept] for key, listed in wanted.items()}


def _by_medium(plan: list[Planned], places: Iterable[int]) -> list[list[int]]:
    """Bring together the questions about each medium, wherever they stand, to encode it once."""
    together: dict[Path, list[int]] = {}
    for place in places:
        together.setdefault(plan[place].question.media, []).append(place)
    return list(together.values())
