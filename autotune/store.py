"""Tuned configs on disk: the user's cache, and the tables that ship with the package.

The cache has one small file for each entry, written by atomic rename. So processes need no lock,
none can lose another's entry, and installs with different Tritons can share a folder.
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
    """What an entry is for."""

    gpu: str
    kernel: str
    dtype: str
    sizes: tuple[int, ...]
    triton: str
    source: str
    """A digest of the kernel's source."""

    def is_like(self, other: "Place") -> bool:
        """Whether they differ at most in the sizes' values, Triton and the source."""
        same = (self.gpu, self.kernel, self.dtype) == (other.gpu, other.kernel, other.dtype)
        return same and len(self.sizes) == len(other.sizes)


class Entry(NamedTuple):
    place: Place
    variant: str
    """How the config differs from the heuristic's, such as "BLOCK up + BLOCK up"."""
    config: dict[str, int]
    default_us: float
    tuned_us: float
    """The whole op's times, with the heuristic's config and with this one."""


def folder(root: Path | str | None = None) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = root or os.environ.get("TOKENSIEVE_CACHE_DIR") or f"{home}/tokensieve"
    return Path(os.path.expanduser(root), "autotune")


def is_ignored() -> bool:
    """Ranks on machines whose caches may differ set this, so that all get the same bits."""
    switch = os.environ.get("TOKENSIEVE_IGNORE_CACHE", "")
    return switch.strip().lower() not in ("", "0", "false", "no", "off")


def find(place: Place) -> Entry | None:
    return next((entry for entry in _read(_path(place)) if entry.place == place), None)


def save(entry: Entry) -> None:
    """It ends the search for that place."""
    _write(_path(entry.place), encode([entry]))
    with suppress(OSError):
        _trials_path(entry.place).unlink()


def trials(place: Place) -> dict[str, float]:
    """The times that an unfinished search has taken. If they are damaged, it takes them again."""
    try:
        times = _load(_trials_path(place), TRIALS)["times"]
        return {name: float(time) for name, time in times.items()}
    except _UNREADABLE:
        return {}


def save_trials(place: Place, times: dict[str, float]) -> None:
    content = {"format": TRIALS, "version": VERSION, "times": times}
    _write(_trials_path(place), json.dumps(content).encode())


def cached(root: Path | None = None) -> list[Entry]:
    """Every entry of the user's cache, or of the one in `root`, whether or not it is still good."""
    entries = (entry for path in folder(root).glob("*.json") for entry in _read(path))
    return sorted(entries, key=lambda entry: entry.place)


def clear(prefix: str = "") -> int:
    """Remove and count the entries whose kernels start so. Unfinished work goes too."""
    paths = list(folder().glob(f"{prefix}*-{'[0-9a-f]' * 16}.json"))
    for path in [*paths, *folder().glob(f"{prefix}*.trials")]:
        path.unlink(missing_ok=True)
    for draft in folder().glob(f"{_files.DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)
    return len(paths)


@functools.cache
def shipped() -> list[Entry]:
    return [entry for path in sorted(TABLES.glob("*.json")) for entry in _read(path)]


def encode(entries: Iterable[Entry], **header: Any) -> bytes:
    """A cache file, or a table. `header` may add to the envelope, or replace its format."""
    rows = [entry.place._asdict() | entry._asdict() for entry in entries]
    for row in rows:
        del row["place"]
    content = {"format": FORMAT, "version": VERSION, **header, "entries": rows}
    return (json.dumps(content, indent=1) + "\n").encode()


def decode(content: dict[str, Any]) -> list[Entry]:
    """The entries of a cache file, or of a table."""
    return [_decode(row) for row in content["entries"]]


def warn_once(problem: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"tokensieve: {problem}. Default configs stand in.", stacklevel=2)


def _path(place: Place) -> Path:
    digest = hashlib.sha256(json.dumps(place).encode()).hexdigest()[:16]
    return folder() / f"{place.kernel}-{digest}.json"


def _trials_path(place: Place) -> Path:
    return _path(place).with_suffix(".trials")


def _write(path: Path, content: bytes) -> None:
    try:
        folder().mkdir(parents=True, exist_ok=True)
        _files.write(path, content)
    except OSError as error:
        warn_once(f"cannot write to the autotune cache {folder()}: {error.strerror}")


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
