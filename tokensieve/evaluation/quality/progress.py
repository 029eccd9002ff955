"""The results of a run so far, with all that earlier runs left in the same file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tokensieve._console import CommandError
from tokensieve.evaluation.quality import scoring, storage, tables
from tokensieve.evaluation.quality.summary import Json

ANSWERS, TIMES = PARTS = "pairs", "times"
# A later run knows a question by these keys of its record.
_IDENTITY = (
    "media", "source", "is_video", "group", "kind", "question", "right_answers", "wrong_answers"
)  # fmt: skip


class Progress:
    """A run has two parts, the answers and the times, with a record for each question."""

    def __init__(
        self, file: Path, header: Json, planned: Mapping[str, Sequence[Json]], overwrite: bool
    ) -> None:
        """`planned` describes the questions of each part, in order.

        Unless `overwrite` is set, this takes over the file's records, or refuses the file.
        """
        self._file, self._header, self._planned = file, header, planned
        self._overwrite, self._is_saved = overwrite, False
        # Each record stands under its own JSON, so one that is read twice is kept once.
        self._records: dict[str, dict[str, Json]] = {part: {} for part in PARTS}
        self._take_stored()

    @property
    def has_records(self) -> bool:
        return any(self._records.values())

    def missing(self, part: str, rounds: int = 0) -> list[int]:
        """Return the places in the plan whose question has no record of that many rounds."""
        records = enumerate(self._serving(part))
        return [place for place, record in records if not record or _rounds(record) < rounds]

    def add(self, part: str, place: int, measured: Json) -> None:
        # A resumed run may have another commit or number of threads, so each record has its own.
        where = {"environment": self._header["environment"]}
        record = self._planned[part][place] | where | measured
        self._records[part][json.dumps(record)] = record
        if self._is_saved:
            storage.append(self._file, self._header | {part: [record]})
        else:
            self.save()

    def save(self) -> None:
        self._take_stored()  # Another run may have added to the file since.
        storage.save(self._file, self.results)
        self._overwrite, self._is_saved = False, True

    @property
    def results(self) -> Json:
        """Records that serve none of the questions asked now are kept, as spare ones."""
        serving = {part: self._serving(part) for part in PARTS}
        parts = {part: [record for record in serving[part] if record] for part in PARTS}
        used = {id(record) for records in parts.values() for record in records}
        spare = {x: [y for y in self._records[x].values() if id(y) not in used] for x in PARTS}
        return self._header | {"finished": parts == serving, **parts, "spare": spare}

    def _serving(self, part: str) -> list[Json | None]:
        best = {_identity(x): x for x in sorted(self._records[part].values(), key=_rounds)}
        return [best.get(_identity(planned)) for planned in self._planned[part]]

    def _take_stored(self) -> None:
        remedy = "Give --overwrite to replace it, or write to another file"
        with _reading(self._file, f". {remedy}"):
            for earlier in [] if self._overwrite else storage.load(self._file):
                self._require_same_options(earlier)
                for part in PARTS:
                    for record in (*earlier.get("spare", {}).get(part, ()), *earlier.get(part, ())):
                        if part == ANSWERS:
                            _score(record)
                        self._records[part][json.dumps(record)] = record
            tables.render(self.results)  # This fails if a record is damaged.

    def _require_same_options(self, earlier: Json) -> None:
        if earlier["version"] != self._header["version"]:
            raise ValueError(f"{self._file} is of version {earlier['version']}, which cannot go on")
        theirs = _options(earlier)
        for name, ours in _options(self._header).items():
            # An option that the earlier run did not know only adds rows.
            if theirs.get(name, ours) != ours:
                raise ValueError(
                    f"{self._file} holds a run that differs in its {name}, "
                    f"{json.dumps(theirs[name])} against {json.dumps(ours)}"
                )


def stored(file: Path) -> Json:
    """Return the results in a file of any version, with what a run has added since it saved."""
    with _reading(file):
        if not (documents := storage.load(file)):
            raise ValueError(f"cannot read {file}: it is missing or empty")
        results, *added = documents
        for document in added:
            for part in PARTS:
                results.setdefault(part, []).extend(document.get(part, ()))
        tables.render(results)  # This fails if a record is damaged.
    return results


@contextmanager
def _reading(file: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CommandError(f"{error}{remedy}") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        problem = f"{file} is damaged ({type(error).__name__}: {error})"
        raise CommandError(f"{problem}{remedy}") from error


def _identity(record: Json) -> str:
    return json.dumps([record[key] for key in _IDENTITY])


def _rounds(record: Json) -> int:
    return int(record.get("rounds", 0))


def _score(record: Json) -> None:
    """Score the stored replies again, so that one rule holds for a whole table."""
    answers, wrong = record["right_answers"], record["wrong_answers"]
    for variant in record["variants"] if answers else []:
        variant["right"] = scoring.is_right(variant["answer"], answers, wrong)


def _options(results: Json) -> Json:
    """Return everything that must agree for two runs' records to stand in one table."""
    environment = results["environment"]
    return {
        "model": results["model"],
        "reuse_tolerance": "inf",  # A file that names none is of a run in which no change spread.
        **results["run"],
        "version of transformers": results["transformers"],
        "version of tokensieve": environment["tokensieve"],
        "device": environment["gpu"] or environment["cpu"],
    }
