"""Check the kernels against the float64 oracle: on real tokens and edge cases, or on your input."""

import argparse
from pathlib import Path

from tokensieve._console import say, show, write_file
from tokensieve.cli import _common, _own_case
from tokensieve.perf.harness import check, results_file
from tokensieve.perf.output import junit, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_suite_arguments(parser)
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML here")
    _own_case.add_arguments(parser, shape=False, tensors=True)


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    own_case = _own_case.is_asked_for(arguments, algorithms)
    _common.require_distinct(arguments, "input", "json", "junit")
    _common.require_writable(arguments.json)
    _common.require_writable(arguments.junit)
    device = _common.best_device(arguments.require_gpu)
    _common.prepare_triton(device)

    results = results_file.new("check", device)
    outcomes: list[check.Outcome] = []
    for algorithm in algorithms:
        workloads = _own_case.workloads(arguments, algorithm, device) if own_case else None
        say(f"Checking {algorithm} on {results_file.describe(results['environment'])}")
        outcomes += check.run(algorithm, device, workloads)

    _common.report_plans(results)
    results |= check.summary(outcomes)
    try:
        _common.write_json(arguments.json, results)
        if arguments.junit:
            write_file(arguments.junit, junit.render(outcomes, results["environment"]))
    finally:
        show(report.outcomes(outcomes))
    return 0 if results["passed"] else 1
