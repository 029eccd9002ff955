"""What the subcommands share: their arguments, the choice of device, and checks of files."""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tokensieve._console import CommandError, say, write_file
from tokensieve.kernels import _plans
from tokensieve.perf.harness import bench, results_file, suite
from tokensieve.testing import processes

_PACKAGES = {"PIL": "pillow", "pillow_heif": "pillow-heif", "skimage": "scikit-image"}


def best_device(require_gpu: bool = False) -> torch.device:
    if require_gpu and not torch.cuda.is_available():
        raise CommandError("--require-gpu was given, and PyTorch finds no GPU")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise CommandError("the kernels need the triton package, which is published for Linux")


def require_extra(command: str, modules: Sequence[str]) -> None:
    """Refuse to run without `modules`, with a remedy that needs no checkout."""
    if missing := [_PACKAGES.get(x, x) for x in modules if importlib.util.find_spec(x) is None]:
        raise CommandError(f"{command} needs more packages: pip install {' '.join(missing)}")


def prepare_triton(device: torch.device) -> None:
    """Compile for a GPU, whatever the environment says, and interpret on a CPU."""
    require_triton()
    processes.set_interpreter(device.type != "cuda")
    if device.type != "cuda":
        say("No GPU found: the kernels run in Triton's interpreter, with memory checks.")


def report_plans(results: dict[str, Any]) -> None:
    """Say whether launch plans are on, and why not, and record that among the results."""
    environment = results["environment"]
    reason = _plans.why_off() if environment["triton"] else "Triton is not installed"
    if not (reason or environment["gpu"]):
        reason = "there is no GPU"
    environment["plans"] = f"off: {reason}" if reason else "on"
    say(f"Launch plans are {environment['plans']}.")


def positive(text: str) -> float:
    """Parse an argument that must be a number above 0."""
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


def add_algorithms(parser: argparse.ArgumentParser) -> None:
    known = ", ".join(suite.algorithms())
    parser.add_argument(
        "algorithms",
        nargs="*",
        metavar="algorithm",
        help=f"{known}, or your own my_package.suites:SUITE (default: all of ours)",
    )


def add_suite_arguments(parser: argparse.ArgumentParser) -> None:
    add_algorithms(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")


def chosen_algorithms(names: list[str], may_interpret: bool = True) -> list[str]:
    """Return the algorithms to run, after importing any suite that is in another package.

    That imports Triton, so its mode is chosen first: it interprets if it may and there is no GPU.
    """
    for name in names:
        if not suite.is_external(name):
            require_ours(name)
            continue
        processes.set_interpreter(may_interpret and not torch.cuda.is_available())
        if os.getcwd() not in sys.path:  # The package need not be installed.
            sys.path.append(os.getcwd())
        try:
            suite.load(name)
        except Exception as error:
            raise CommandError(f"cannot load {name}: {bench.one_line(error)}") from error
    return list(dict.fromkeys(names)) or suite.algorithms()


def require_ours(name: str) -> None:
    if name not in (known := suite.algorithms()):
        raise CommandError(f"unknown algorithm {name!r}; choose from {', '.join(known)}")


def require_distinct(arguments: argparse.Namespace, *options: str) -> None:
    """Refuse one path for two of these options, since one file would replace the other."""
    seen: dict[Path, str] = {}
    for option in options:
        given = getattr(arguments, option)
        for path in given if isinstance(given, list) else [given]:
            if path and (other := seen.setdefault(path.resolve(), option)) != option:
                raise CommandError(f"--{other} and --{option} are the same file, {path}")


def require_writable(path: Path | None) -> None:
    """Refuse a bad destination before the work, not after it."""
    if path is None:
        return
    try:
        if path.exists() and not path.is_file():
            raise CommandError(f"cannot write {path}: it is not a regular file")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def require_plottable(path: Path | None) -> None:
    require_writable(path)
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if path and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install matplotlib")


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path is not None:
        write_file(path, results_file.encode(results))
