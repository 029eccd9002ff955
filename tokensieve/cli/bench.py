"""Time the ops against their rivals. With no GPU, time the CPU path and inspect the kernels."""

import argparse

from tokensieve.cli import _common
from tokensieve.cli._common import say
from tokensieve.perf import bench, report, results_file
from tokensieve.perf.parity import ParityError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_suite_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    _common.require_writable(arguments.json)
    device = _common.best_device()
    if device.type == "cuda":
        _common.prepare_triton(device)
    else:
        say("No GPU found: timing the CPU path. The kernels' speed is not measured.")

    results = results_file.new("bench", device)
    try:
        results["algorithms"] = {name: bench.run(name, device, say) for name in algorithms}
    except ParityError as error:
        say(f"tokensieve: a wrong result is not timed: {error}")
        return 1
    print(report.render(results))
    _common.write_json(arguments.json, results)
    return 0
