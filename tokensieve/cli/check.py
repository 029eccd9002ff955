"""Check the kernels against the float64 oracle, on real tokens and on edge cases."""

import argparse
from collections import Counter

from tokensieve.cli import _common
from tokensieve.cli._common import CommandError, say
from tokensieve.perf import check, report, results_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_suite_arguments(parser)
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    _common.require_writable(arguments.json)
    device = _common.best_device()
    if arguments.require_gpu and device.type != "cuda":
        raise CommandError("--require-gpu was given, and PyTorch finds no GPU")
    _common.prepare_triton(device)

    results = results_file.new("check", device)
    outcomes: list[check.Outcome] = []
    for algorithm in algorithms:
        say(f"Checking {algorithm} on {results_file.describe(results['environment'])}")
        outcomes += check.run(algorithm, device)

    rows = [(o.algorithm, o.case, o.status, o.detail.splitlines()[0]) for o in outcomes]
    print(report.table(["Algorithm", "Case", "Result", "Detail"], rows))
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"\n{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")

    results |= {"passed": not counts["FAIL"], "cases": [o._asdict() for o in outcomes]}
    _common.write_json(arguments.json, results)
    return 1 if counts["FAIL"] else 0
