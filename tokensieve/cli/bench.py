"""Time the ops against their rivals. With no GPU, time the CPU path and inspect the kernels."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tokensieve._console import CommandError, say, show, write_file
from tokensieve.cli import _common, _own_case
from tokensieve.perf.harness import bench, compare, profile, results_file, suite
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.harness.suite import COMPILED, ORIGINAL, REFERENCE, Workload
from tokensieve.perf.output import report

Json = dict[str, Any]

RIVALS = {
    "original": [ORIGINAL],
    "reference": [REFERENCE],
    "compile": [COMPILED],
    "rivals": [ORIGINAL, REFERENCE, COMPILED],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_suite_arguments(parser)
    _own_case.add_arguments(parser, shape=True, tensors=True)
    parser.add_argument(
        "--workload",
        action="append",
        metavar="TEXT",
        help="time only the workloads with this in their name; may be repeated",
    )
    parser.add_argument(
        "--without", action="append", choices=RIVALS, help="leave a rival out; may be repeated"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also give each kernel's time, and the host's"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="--profile, and write a trace for Perfetto"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="OLD", help="fail if slower than in this --json file"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="plot time against size, as PNG, SVG or PDF"
    )


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    own_case = _own_case.is_asked_for(arguments, algorithms)
    _require_files(arguments, own_case)
    trace: list[Json] | None = [] if arguments.profile or arguments.trace else None
    device = _common.best_device(arguments.require_gpu)
    if device.type == "cuda":
        _common.prepare_triton(device)
    elif trace is not None:
        _common.require_triton()
    results = results_file.new("bench", device)
    old = arguments.compare and _baseline(arguments.compare, results, algorithms)
    chosen: dict[str, Sequence[Workload] | None] = {
        name: _own_case.workloads(arguments, name, device) if own_case else None
        for name in algorithms
    }
    if arguments.workload:
        chosen = _picked(chosen, arguments.workload, device)
    if device.type != "cuda":
        say("No GPU found: timing the CPU path. The kernels' speed is not measured.")
    _common.report_plans(results)

    meter, without = Meter(device), [x for name in arguments.without or () for x in RIVALS[name]]
    try:
        results["algorithms"] = {
            name: bench.run(name, meter, say, workloads, without, trace)
            for name, workloads in chosen.items()
        }
    except ParityError as error:
        say(f"tokensieve: a wrong result is not timed: {error}")
        return 1
    try:
        _write_files(arguments, results, trace or [])
    finally:
        show(report.render(results))
    return _compare(arguments.compare, old, results) if old else 0


def _picked(
    chosen: dict[str, Sequence[Workload] | None], texts: list[str], device: torch.device
) -> dict[str, Sequence[Workload] | None]:
    """Return the workloads that `--workload` names. A part of a name picks all that contain it."""

    def typed(name: str) -> str:
        return name.lower().replace("×", "x").replace("→", "->")

    offered = [
        (algorithm, workload)
        for algorithm, workloads in chosen.items()
        for workload in workloads or suite.load(algorithm).with_sweep()
        if device.type == "cuda" or workload.on_cpu
    ]
    names, wanted = [typed(workload.name) for _, workload in offered], set[str]()
    for text in map(typed, texts):
        if not (found := {text} & set(names) or {name for name in names if text in name}):
            listed = "".join(f"\n  {algorithm}: {each.name}" for algorithm, each in offered)
            raise CommandError(f"no workload's name has {text!r}. This machine times:{listed}")
        wanted |= found
    picked: dict[str, list[Workload]] = {}
    for algorithm, workload in offered:
        if typed(workload.name) in wanted:
            picked.setdefault(algorithm, []).append(workload)
    return dict(picked)


def _require_files(arguments: argparse.Namespace, own_case: bool) -> None:
    for read in ("input", "compare"):
        _common.require_distinct(arguments, read, "plot", "trace")
    _common.require_distinct(arguments, "input", "json", "plot", "trace")
    _common.require_writable(arguments.json)
    _common.require_writable(arguments.trace)
    if arguments.plot and own_case:
        raise CommandError("--plot draws the sweep, which --shape and --input leave out")
    _common.require_plottable(arguments.plot)


def _write_files(arguments: argparse.Namespace, results: Json, trace: list[Json]) -> None:
    _common.write_json(arguments.json, results)
    if arguments.trace:
        write_file(arguments.trace, profile.encode(trace))
    if arguments.plot:
        plot = importlib.import_module("tokensieve.perf.output.plot")
        write_file(arguments.plot, plot.render(results, arguments.plot.suffix[1:].lower()))


def _compare(path: Path, old: Json, results: Json) -> int:
    changes, parts = list(compare.changes(old, results)), [f"\n## Against {path}"]
    if changes:
        parts.append(report.changes(changes))
    if unmatched := list(compare.unmatched(old, results)):
        parts.append(report.table(["Algorithm", "Not compared", "Timed only"], unmatched))
    show("\n\n".join(parts))
    if not changes:
        raise CommandError(f"cannot compare with {path}: it shares no workload")
    return int(any(change.regressed for change in changes))


def _baseline(path: Path, results: Json, algorithms: list[str]) -> Json:
    """Read and check the file of `--compare`, before the work and before `--json` replaces it."""
    try:
        with results_file.opened(path, results["format"]) as old:
            before, timed = compare.machine(old["environment"]), compare.timings(old)
        if before != (now := compare.machine(results["environment"])):
            raise ValueError(f"it was measured on {before}, and this machine has {now}")
        if not any(algorithm in algorithms for algorithm, _ in timed):
            raise ValueError(f"it has no times for {', '.join(algorithms)}")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"cannot compare with {path}: {error}") from error
    return old
