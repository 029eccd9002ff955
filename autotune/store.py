"""Read and write tuned configs: the user's cache, and the tables that ship with the package.

The cache has one small file for each entry, which is written by atomic rename. Processes therefore
need no lock, none can overwrite another's entries, and installations with different versions of
Triton can share one folder.
"""

import functools
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokensieve import _files

FORMAT, TRIALS, VERSION = "tokensieve.autotune", "tokensieve.trials", 1
TABLES = Path(__file__).parent / "tables"

_UNREADABLE = OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError
_warned = False


class Place(NamedTuple):
    """Everything that a tuned config was measured for, which identifies its entry."""

    gpu: str
    kernel: str
    dtype: str
    sizes: tuple[int, ...]
    triton: str
    source: str
    """A digest of the kernel's source."""

    def is_like(self, other: "Place") -> bool:
        """Return whether both have the same GPU, kernel, dtype and number of sizes."""
        same = (self.gpu, self.kernel, self.dtype) == (other.gpu, other.kernel, other.dtype)
        return same and len(self.sizes) == len(other.sizes)


class Entry(NamedTuple):
    place: Place
    variant: str
    """How the config differs from the heuristic's, such as "BLOCK up + BLOCK up"."""
    config: dict[str, int]
    default_us: float
    tuned_us: float
    """The whole op's time with this config. `default_us` is its time with the heuristic's."""


def folder(root: Path | str | None = None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = root or os.environ.get("TOKENSIEVE_CACHE_DIR") or f"{home}/tokensieve"
    return Path(os.path.expanduser(root), "autotune")


def is_ignored() -> bool:
    """Return whether `TOKENSIEVE_IGNORE_CACHE` is set.

    Tensor-parallel ranks whose caches may differ set it, so that all of them get the same results.
    """
    switch = os.environ.get("TOKENSIEVE_IGNORE_CACHE", "")
    return switch.strip().lower() not in ("", "0", "false", "no", "off")


def find(place: Place) -> Entry | None:
    return next((entry for entry in _read(_path(place)) if entry.place == place), None)


def save(entry: Entry, root: Path | None = None) -> None:
    """Store a tuned config, and delete the saved trials of the search that found it."""
    _write(_path(entry.place, root), encode([entry]))
    with suppress(OSError):
        _trials_path(entry.place, root).unlink()


def trials(place: Place) -> dict[str, float]:
    """Return the times that an unfinished search has measured, or none if their file is damaged."""
    try:
        times = _load(_trials_path(place), TRIALS)["times"]
        return {name: float(time) for name, time in times.items()}
    except _UNREADABLE:
        return {}


def save_trials(place: Place, times: dict[str, float]) -> None:
    content = {"format": TRIALS, "version": VERSION, "times": times}
    _write(_trials_path(place), json.dumps(content).encode())


def cached(root: Path | None = None) -> list[Entry]:
    """Return every entry of the user's cache, or of the one in `root`, including outdated ones."""
    entries = (entry for path in folder(root).glob("*.json") for entry in _read(path))
    return sorted(entries, key=lambda entry: entry.place)


def clear(kernels: str = "*") -> int:
    """Remove the entries whose kernel's name matches a glob pattern, and return their number.

    Unfinished searches and half-written files are removed too.
    """
    stem = f"{kernels}-{'[0-9a-f]' * 16}"
    paths = list(folder().glob(f"{stem}.json"))
    for path in [*paths, *folder().glob(f"{stem}.trials")]:
        path.unlink(missing_ok=True)
    for draft in folder().glob(f"{_files.DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)
    return len(paths)


@functools.cache
def shipped() -> list[Entry]:
    return [entry for path in sorted(TABLES.glob("*.json")) for entry in _read(path)]


def encode(entries: Iterable[Entry], **header: Any) -> bytes:
    """Return the content of a cache file or a table. `header` adds or replaces top-level keys."""
    rows = [entry.place._asdict() | entry._asdict() for entry in entries]
    for row in rows:
        del row["place"]
    content = {"format": FORMAT, "version": VERSION, **header, "entries": rows}
    return (json.dumps(content, indent=1) + "\n").encode()


def decode(content: dict[str, Any]) -> list[Entry]:
    """Return the entries in the parsed JSON of a cache file or a table."""
    return [_decode(row) for row in content["entries"]]


def warn_once(problem: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"tokensieve: {problem}. Default configs stand in.", stacklevel=2)


def _path(place: Place, root: Path | None = None) -> Path:
    digest = hashlib.sha256(json.dumps(place).encode()).hexdigest()[:16]
    return folder(root) / f"{place.kernel}-{digest}.json"


def _trials_path(place: Place, root: Path | None = None) -> Path:
    return _path(place, root).with_suffix(".trials")


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _files.write(path, content)
    except OSError as error:
        warn_once(f"cannot write to the autotune cache {path.parent}: {error.strerror}")


def _load(path: Path, form: str) -> Any:
    content = json.loads(path.read_bytes())
    if (content["format"], content["version"]) != (form, VERSION):
        raise ValueError(f"it is not version {VERSION} of {form}")
    return content


def _read(path: Path) -> list[Entry]:
    try:
        return decode(_load(path, FORMAT))
    except FileNotFoundError:
        return []
    except _UNREADABLE as error:
        cause = f"{type(error).__name__}: {error}"
        warn_once(f"cannot read the tuned config {path} ({cause}); delete it")
        return []


def _decode(row: dict[str, Any]) -> Entry:
    gpu, kernel, dtype, triton, source, variant = (
        str(row[name]) for name in ("gpu", "kernel", "dtype", "triton", "source", "variant")
    )
    place = Place(gpu, kernel, dtype, tuple(map(int, row["sizes"])), triton, source)
    return Entry(
        place, variant, dict(row["config"]), float(row["default_us"]), float(row["tuned_us"])
    )
