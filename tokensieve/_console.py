"""How a command talks to its user: progress, results, output files and errors."""

import os
import sys
from pathlib import Path
from typing import TextIO

from tokensieve import _files


class CommandError(Exception):
    """A problem that the user can fix. Its message is one line."""


def say(message: str) -> None:
    """Progress and errors go to stderr, so that stdout holds only results."""
    _print(message, sys.stderr)


def show(results: str) -> None:
    _print(results, sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    """Print, and go on working if the reader has closed the pipe, as `head` does."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:  # Python flushes the stream again as it exits.
            os.dup2(nowhere.fileno(), stream.fileno())


def write_file(path: Path, content: bytes) -> None:
    try:
        _files.write(path, content)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
