"""Check the kernels against the float64 oracle, on real tokens and on edge cases."""

import argparse
from pathlib import Path

from tokensieve.cli import _common
from tokensieve.cli._common import CommandError, say
from tokensieve.perf.harness import check, results_file
from tokensieve.perf.output import junit, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_suite_arguments(parser)
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML here")
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    _common.require_writable(arguments.json)
    _common.require_writable(arguments.junit)
    device = _common.best_device()
    if arguments.require_gpu and device.type != "cuda":
        raise CommandError("--require-gpu was given, and PyTorch finds no GPU")
    _common.prepare_triton(device)

    results = results_file.new("check", device)
    outcomes: list[check.Outcome] = []
    for algorithm in algorithms:
        say(f"Checking {algorithm} on {results_file.describe(results['environment'])}")
        outcomes += check.run(algorithm, device)

    print(report.outcomes(outcomes))
    results |= check.summary(outcomes)
    _common.write_json(arguments.json, results)
    if arguments.junit:
        _common.write_file(arguments.junit, junit.render(outcomes))
    return 0 if results["passed"] else 1
