"""Time the ops against their rivals. With no GPU, time the CPU path and inspect the kernels."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tokensieve._console import CommandError, say, show, write_file
from tokensieve.cli import _common, _own_case, compare
from tokensieve.perf.harness import bench, profile, results_file, suite
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import COMPILED, ORIGINAL, REFERENCE, Workload
from tokensieve.perf.output import report
from tokensieve.testing import KernelFault

Json = dict[str, Any]
Chosen = dict[str, Sequence[Workload] | None]
"""The workloads to time, by algorithm. None stands for all of a suite's."""

RIVALS = {"original": [ORIGINAL], "reference": [REFERENCE], "compile": [COMPILED]}
_ONLY_FOR_TIMING = "shape input workload without profile trace plot require_gpu"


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
        "--without",
        action="append",
        metavar="RIVAL",
        help=f"leave out {', '.join(RIVALS)}, a rival by its name, or all rivals; may be repeated",
    )
    parser.add_argument(
        "--static", action="store_true", help="time nothing; give registers, spills and bytes"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also give each kernel's time, and the host's"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="--profile, and write a trace for Perfetto"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="OLD", help="fail on a regression from this --json file"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="plot time against size, as PNG, SVG or PDF"
    )


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms, may_interpret=False)
    own_case = _own_case.is_asked_for(arguments, algorithms)
    _require_files(arguments)
    device = _device(arguments)
    results, trace = results_file.new("bench", device), list[Json]()
    old = arguments.compare and _baseline(arguments, results, algorithms)
    try:
        if arguments.static:
            results["algorithms"] = bench.without_times(algorithms, say)
        else:
            chosen = _workloads(arguments, algorithms, own_case, device)
            if device.type != "cuda":
                say("No GPU found: timing the CPU path. The kernels' speed is not measured.")
            _common.report_plans(results)
            results["algorithms"] = _time(arguments, chosen, Meter(device), trace)
    except (AssertionError, KernelFault) as error:
        say(f"tokensieve: a wrong result is not timed: {error}")
        return 1
    try:
        _write_files(arguments, results, trace)
    finally:
        show(report.render(results) + "\n" * bool(old))
    return compare.judge(arguments.compare, old, results) if old else 0


def _device(arguments: argparse.Namespace) -> torch.device:
    """Return the device to time on, and make sure that the work has Triton if it needs it."""
    if arguments.static:
        if given := [name for name in _ONLY_FOR_TIMING.split() if getattr(arguments, name)]:
            raise CommandError(
                f"--static times nothing, so it takes no --{given[0].replace('_', '-')}"
            )
        _common.require_triton()
        return torch.device("cpu")
    device = _common.best_device(arguments.require_gpu)
    if device.type == "cuda":
        _common.prepare_triton(device)
    elif arguments.profile or arguments.trace:
        _common.require_triton()
    return device


def _workloads(
    arguments: argparse.Namespace, algorithms: list[str], own_case: bool, device: torch.device
) -> Chosen:
    chosen: Chosen = {
        name: _own_case.workloads(arguments, name, device) if own_case else None
        for name in algorithms
    }
    return _picked(chosen, arguments.workload, device) if arguments.workload else chosen


def _time(arguments: argparse.Namespace, chosen: Chosen, meter: Meter, trace: list[Json]) -> Json:
    named = (name for algorithm in chosen for name in suite.load(algorithm).rivals)
    choices = {**{name: [name] for name in named}, **RIVALS}
    choices["rivals"] = [name for names in choices.values() for name in names]
    if unknown := [name for name in arguments.without or () if name not in choices]:
        raise CommandError(f"--without takes {', '.join(choices)}, got {unknown[0]!r}")
    without = [name for choice in arguments.without or () for name in choices[choice]]
    events = trace if arguments.profile or arguments.trace else None
    return {
        name: bench.run(name, meter, say, each, without, events) for name, each in chosen.items()
    }


def _picked(chosen: Chosen, texts: list[str], device: torch.device) -> Chosen:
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


def _require_files(arguments: argparse.Namespace) -> None:
    for read in ("input", "compare"):
        _common.require_distinct(arguments, read, "plot", "trace")
    _common.require_distinct(arguments, "input", "json", "plot", "trace")
    _common.require_writable(arguments.json)
    _common.require_writable(arguments.trace)
    _common.require_plottable(arguments.plot)


def _write_files(arguments: argparse.Namespace, results: Json, trace: list[Json]) -> None:
    _common.write_json(arguments.json, results)
    if arguments.trace:
        write_file(arguments.trace, profile.encode(trace))
    if arguments.plot:
        plot = importlib.import_module("tokensieve.perf.output.plot")
        write_file(arguments.plot, plot.render(results, arguments.plot.suffix[1:].lower()))


def _baseline(arguments: argparse.Namespace, results: Json, algorithms: list[str]) -> Json:
    """Read and check the file of `--compare`, before the work and before `--json` replaces it."""
    old = compare.read(path := arguments.compare)
    if not arguments.static:
        compare.require_same_machine(path, old, results, "this machine has")
    if not set(algorithms) & set(old["algorithms"]):
        raise CommandError(
            f"cannot compare with {path}: it has no times for {', '.join(algorithms)}"
        )
    return old
