"""A results file, and the journal beside it that takes each new record while a run goes on.

Each line of the journal is a whole results document with one record, so adding a record costs the
same however long the run is. Saving the results folds the journal into the file.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from tokensieve._console import CommandError, write_file
from tokensieve.evaluation.quality.summary import Json
from tokensieve.perf.harness import results_file

FORMAT = "tokensieve.quality"


def journal_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.journal")


def load(file: Path) -> list[Json]:
    """Return the file's document, unless it is missing or empty, and then the journal's."""
    journal = journal_of(file)
    try:
        found = [results_file.load(file, FORMAT)] if file.exists() and file.stat().st_size else []
        # What follows the last line break is a record that was cut off as it was written.
        lines = journal.read_bytes().split(b"\n")[:-1] if journal.exists() else []
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error
    try:
        return found + [json.loads(line) for line in lines]
    except ValueError as error:
        raise ValueError(f"{journal.name} is damaged: {error}") from error


def append(file: Path, document: Json) -> None:
    try:
        with journal_of(file).open("ab") as journal:
            journal.write(f"{json.dumps(document)}\n".encode())
    except OSError as error:
        raise CommandError(f"cannot write {journal_of(file)}: {error.strerror}") from error


def save(file: Path, results: Json) -> None:
    """`results` must hold everything that the journal does."""
    write_file(file, results_file.encode(results))
    journal_of(file).unlink(missing_ok=True)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_apart(outputs: Iterable[Path | None], inputs: Collection[Path]) -> None:
    for output in (path for path in outputs if path and path.exists()):
        if any(os.path.exists(path) and output.samefile(path) for path in inputs):
            raise CommandError(f"writing {output} would overwrite an input")
