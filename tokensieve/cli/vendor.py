"""Copy one algorithm into a folder, as a package that works without tokensieve."""

import argparse
import keyword
import shlex
import shutil
from pathlib import Path

from tokensieve import _vendor
from tokensieve._console import CommandError, show
from tokensieve._vendor import _hub
from tokensieve.cli import _common
from tokensieve.perf.harness import suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", help=f"one of {', '.join(suite.algorithms())}")
    parser.add_argument("folder", type=Path, help="the package to write; new or empty")
    parser.add_argument(
        "--hub", action="store_true", help="write a repository for Hugging Face's `kernels`"
    )


def run(arguments: argparse.Namespace) -> int:
    _common.require_ours(algorithm := arguments.algorithm)
    folder: Path = arguments.folder
    name = folder.resolve().name
    if not arguments.hub and (not name.isidentifier() or keyword.iskeyword(name)):
        raise CommandError(f"Python cannot import a folder called {name!r}; try {algorithm!r}")

    files = _vendor.package(algorithm)
    if arguments.hub:
        files = _hub.repository(algorithm, files)
    try:
        _write(folder, files)
    except OSError as error:
        raise CommandError(f"cannot write {folder}: {error.strerror}") from error
    (test,) = (folder / path for path in files if path.name == "test_parity.py")
    show(f"Wrote {len(files)} files to {folder}. To check them, run")
    show(f"    pytest {shlex.quote(str(test))}")
    return 0


def _write(folder: Path, files: _vendor.Files) -> None:
    """Write all of the files, or leave the folder empty."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise CommandError(f"{folder} is not empty; name a new folder, or empty this one first")
    try:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
    except BaseException:
        for entry in {folder / path.parts[0] for path in files}:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
        raise
