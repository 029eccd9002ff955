"""How a command talks to its user: progress, results, output files and errors."""

import os
import re
import sys
from pathlib import Path
from typing import TextIO

from tokensieve import _files

# A terminal obeys these characters, or they turn the text around, or XML forbids them.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]+")


class CommandError(Exception):
    """A problem that the user can fix. Its message is one line."""


def one_line(text: str) -> str:
    """Replace line breaks and other control characters, so that a user's text stays text."""
    return _CONTROLS.sub(" ", text)


def say(message: str) -> None:
    """Progress and errors go to stderr, so that stdout holds only results."""
    _print(message, sys.stderr)


def show(results: str) -> None:
    _print(results, sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    """Print, and go on working if the reader has closed the pipe, as `head` does."""
    text, encoding = "\n".join(map(one_line, text.split("\n"))), stream.encoding or "utf-8"
    try:  # Windows gives a redirected stream a code page, which lacks most characters.
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:  # Python flushes the stream again as it exits.
            os.dup2(nowhere.fileno(), stream.fileno())


def write_file(path: Path, content: bytes) -> None:
    try:
        _files.write(path, content)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
