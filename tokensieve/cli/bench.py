"""Time the ops against their rivals. With no GPU, time the CPU path and inspect the kernels."""

import argparse
import importlib
import importlib.util
from pathlib import Path
from typing import Any

from tokensieve.cli import _common
from tokensieve.cli._common import CommandError, say
from tokensieve.perf.harness import bench, compare, results_file
from tokensieve.perf.harness.parity import ParityError
from tokensieve.perf.output import report

Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_suite_arguments(parser)
    parser.add_argument(
        "--compare", type=Path, metavar="OLD", help="fail if slower than in this --json file"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="plot time against size, as PNG, SVG or PDF"
    )


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    _common.require_writable(arguments.json)
    _require_plottable(arguments.plot)
    device = _common.best_device()
    results = results_file.new("bench", device)
    old = arguments.compare and _baseline(arguments.compare, results, algorithms)
    if device.type == "cuda":
        _common.prepare_triton(device)
    else:
        say("No GPU found: timing the CPU path. The kernels' speed is not measured.")

    try:
        results["algorithms"] = {name: bench.run(name, device, say) for name in algorithms}
    except ParityError as error:
        say(f"tokensieve: a wrong result is not timed: {error}")
        return 1
    print(report.render(results))
    _common.write_json(arguments.json, results)
    if arguments.plot:
        plot = importlib.import_module("tokensieve.perf.output.plot")
        _common.write_file(arguments.plot, plot.render(results, arguments.plot.suffix[1:].lower()))
    if not old:
        return 0
    changes = list(compare.changes(old, results))
    if not changes:
        raise CommandError(f"cannot compare with {arguments.compare}: it shares no workload")
    print(f"\n## Against {arguments.compare}\n\n{report.changes(changes)}")
    return int(any(change.regressed for change in changes))


def _require_plottable(path: Path | None) -> None:
    _common.require_writable(path)
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if path and importlib.util.find_spec("matplotlib") is None:
        raise CommandError('--plot needs matplotlib: pip install ".[plot]"')


def _baseline(path: Path, results: Json, algorithms: list[str]) -> Json:
    """Read and checked before the work, and before `--json` can replace it."""
    try:
        old = results_file.load(path, results["format"])
        compare.require_same_machine(old, results)
        if not any(algorithm in algorithms for algorithm, _ in compare.timings(old)):
            raise ValueError(f"it has no times for {', '.join(algorithms)}")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"cannot compare with {path}: {error}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise CommandError(f"cannot compare with {path}: it is damaged ({error!r})") from error
    return old
