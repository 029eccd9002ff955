"""Measure each pruning method's right answers against its time to the first token."""

import argparse
import importlib
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokensieve import patch_merge, patch_reuse
from tokensieve._console import CommandError, show, write_file
from tokensieve.cli import _common, prune
from tokensieve.evaluation.quality import progress, storage, tables
from tokensieve.evaluation.quality.summary import Json
from tokensieve.integrations.transformers._options import Settings

_LEAST = {"pairs": 1, "frames": 1, "timed": 0, "rounds": 1, "answer_tokens": 1, "seed": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, metavar="FILE", help="your own questions, as JSON Lines")
    source("--clip", action="store_true", help="only the generated questions on the bundled clip")
    source("--group", nargs="+", metavar="NAME", help="only these groups of generated questions")
    source("--show", type=Path, metavar="FILE", help="measure nothing, and print a results file")
    add(
        "--pairs",
        type=int,
        metavar="N",
        help="the first N questions (default: all, or 36 of each group)",
    )
    add("--seed", type=int, default=0, help="of the generated questions (default: 0)")
    add("--frames", type=int, default=8, metavar="N", help="frames of a video (default: 8)")

    add("--model", default=prune.DEFAULT_MODEL, help="a name or folder (default: %(default)s)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the weights (default: bfloat16 on a GPU, and float32 on a CPU)",
    )
    add(
        "--answer-tokens",
        type=int,
        metavar="N",
        help="the longest answer (default: 64, and 12 for the generated questions)",
    )

    add("-q", type=float, nargs="+", default=[0.75], help="fractions to prune (default: 0.75)")
    add(
        "--reuse",
        type=float,
        default=patch_reuse.THRESHOLD,
        help="patch reuse's threshold (default: %(default)s)",
    )
    add(
        "--reuse-tolerance",
        type=float,
        default=patch_reuse.TOLERANCE,
        metavar="TOLERANCE",
        help="patch reuse's tolerance (default: %(default)s)",
    )
    add(
        "--merge",
        type=float,
        default=patch_merge.SHARE,
        metavar="SHARE",
        help="the share of the patches that merge away (default: %(default)s)",
    )
    add("--threshold", type=float, default=0.1, help="PixelPrune's threshold (default: 0.1)")
    add(
        "--method",
        action="append",
        default=[],
        metavar="FILE:FUNCTION",
        help="add rows for a method of your own, as prune_inputs takes one; may be repeated",
    )

    add("--setting", nargs="+", metavar="NAME", help="only these rows, beside the unpruned model")
    add("--timed", type=int, metavar="N", help="questions to time (default: 3 of each group)")
    add(
        "--rounds",
        type=int,
        default=2,
        metavar="N",
        help="pairs with the unpruned model, for each setting and timed question (default: 2)",
    )
    add("--only", choices=["answers", "times"], help="leave the other part for a later run")
    add("--json", type=Path, metavar="FILE", help="keep the results here, and go on from them")
    add("--overwrite", action="store_true", help="measure everything again, and replace that file")
    add("--plot", type=Path, metavar="FILE", help="plot answers against time, as PNG, SVG or PDF")


def run(arguments: argparse.Namespace) -> int:
    _validate(arguments)
    results = _stored(arguments.show, arguments.plot) if arguments.show else _measured(arguments)
    show(tables.render(results))
    if arguments.plot:
        plot = importlib.import_module("tokensieve.evaluation.quality.plot")
        if not plot.points(results):
            raise CommandError("there is nothing to plot, as that takes known answers and times")
        write_file(arguments.plot, plot.render(results, arguments.plot.suffix[1:].lower()))
    return 0


def _validate(arguments: argparse.Namespace) -> None:
    for name, least in _LEAST.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            raise CommandError(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    if wrong := [q for q in arguments.q if not 0 <= q < 1]:
        raise CommandError(f"-q must be a fraction in [0, 1), got {wrong[0]:g}")
    try:
        names = "threshold", "reuse", "reuse_tolerance", "merge"
        options = {name: getattr(arguments, name) for name in names}
        Settings.checked("pixelprune", **options).skipping.require_normalised()
    except ValueError as error:
        raise prune.about_an_option(error) from error
    if arguments.show and arguments.json:
        raise CommandError("--show measures nothing, so it takes no --json")
    _common.require_distinct(arguments, "data", "show", "json", "plot")
    _common.require_writable(arguments.json)
    _common.require_plottable(arguments.plot)
    methods = [Path(text.rpartition(":")[0]) for text in arguments.method]
    storage.require_apart([arguments.json, arguments.plot], methods)


def _stored(file: Path, plot: Path | None) -> Json:
    results = progress.stored(file)
    records = [*results["pairs"], *results.get("spare", {}).get("pairs", ())]
    if plot and plot.exists() and storage.digest(plot) in {x.get("source") for x in records}:
        raise CommandError(f"writing {plot} would overwrite a medium of {file}")
    return results


def _measured(arguments: argparse.Namespace) -> Json:
    _common.require_extra("quality", (*prune.EXTRA_MODULES, "skimage"))
    device = _common.best_device()
    if device.type == "cuda":
        _common.prepare_triton(device)
    own = {text: _method(text) for text in arguments.method}
    from tokensieve.evaluation.quality.run import measure  # It imports the extras.

    return measure(arguments, own, device)


def _method(text: str) -> Callable[..., Any]:
    file, _, name = text.rpartition(":")
    if not Path(file).is_file():
        raise CommandError(f"--method must be FILE:FUNCTION, with a file that exists, got {text}")
    method: Callable[..., Any] | None = runpy.run_path(file).get(name)
    if not callable(method):
        raise CommandError(f"{file} has no function {name!r}")
    try:
        Settings.checked(method, 0.5)
    except TypeError as error:
        raise CommandError(f"{text} must take the tokens and keep") from error
    return method
