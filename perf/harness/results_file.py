"""Write and read what every results file starts with: its format, version and environment."""

import importlib
import json
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

import tokensieve

VERSIONS = {"check": 1, "bench": 1, "quality": 2}
FOLDER = Path(__file__).parents[1] / "results"


def new(command: str, device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "format": f"tokensieve.{command}",
        "version": VERSIONS[command],
        "environment": {
            "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
            "cpu": _cpu_name(),
            "threads": torch.get_num_threads(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": _triton_version(),
            "tokensieve": tokensieve.__version__,
            "commit": _commit(),
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
        },
    }


def encode(results: dict[str, Any]) -> bytes:
    return (json.dumps(results, indent=1, ensure_ascii=False) + "\n").encode()


def load(path: Path, form: str) -> dict[str, Any]:
    """A file of that format. Any other, such as a rehearsal's, raises ValueError."""
    try:
        content = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} must be saved as UTF-8 or UTF-16: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from error
    found = [content.get(key) for key in ("format", "version")] if isinstance(content, dict) else []
    newest = VERSIONS.get(form.removeprefix("tokensieve."), 1)
    known = [[form, version] for version in range(1, newest + 1)]
    if found not in known:
        wanted = " or ".join(map(str, known))
        raise ValueError(f"{path.name} must have the format and version {wanted}, got {found}")
    return dict(content)


@contextmanager
def opened(path: Path, form: str) -> Iterator[dict[str, Any]]:
    """Load a file for a block that reads it. An error in the block reports the file as damaged."""
    content = load(path, form)
    try:
        yield content
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"{path.name} is damaged ({type(error).__name__}: {error})") from error


def environment_of(results: dict[str, Any], algorithm: str) -> dict[str, Any]:
    """Return where an algorithm was timed, which may be an earlier run than the file's own."""
    return dict(results["algorithms"][algorithm].get("environment", results["environment"]))


def provenance(results: dict[str, Any]) -> str:
    """Describe a whole `bench` file, with the commits of any times kept from earlier runs."""
    earlier = [
        f"{algorithm} at {result['environment']['commit'] or result['environment']['time']}"
        for algorithm, result in results["algorithms"].items()
        if "environment" in result
    ]
    return describe(results["environment"]) + (f" ({', '.join(earlier)})" if earlier else "")


def describe(environment: dict[str, Any]) -> str:
    """Return one line that says where results came from."""
    machine = environment["gpu"] or describe_cpu(environment)
    versions = f"torch {environment['torch']}, Triton {environment['triton'] or 'absent'}"
    commit = f", commit {environment['commit']}" if environment["commit"] else ""
    return f"{machine}; {versions}{commit}"


def describe_cpu(environment: dict[str, Any]) -> str:
    threads = environment["threads"]
    return f"{environment['cpu']}, {threads} thread{'s' * (threads != 1)}"


def _triton_version() -> str | None:
    try:
        return str(importlib.import_module("triton").__version__)
    except ImportError:
        return None


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _commit() -> str | None:
    """Return the commit of a checkout. An installed copy may sit inside another repository."""
    root = Path(tokensieve.__file__).resolve().parents[1]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
