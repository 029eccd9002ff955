"""Compile, check, tune and time every op on this GPU, with the most important results first."""

import argparse
import math
import os
import time
from pathlib import Path

from tokensieve._console import CommandError, say, show
from tokensieve.autotune import store
from tokensieve.cli import _common
from tokensieve.perf.gpu_report import stages, units, whole_requests
from tokensieve.perf.gpu_report.ledger import Ledger
from tokensieve.perf.gpu_report.saving import save
from tokensieve.perf.gpu_report.workers import WorkerError
from tokensieve.perf.harness import results_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_algorithms(parser)
    parser.add_argument(
        "--stage", action="append", choices=units.STAGES, help="run only this one; may be repeated"
    )
    parser.add_argument(
        "--minutes", type=_common.positive, default=math.inf, help="stop after this long in all"
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), metavar="FOLDER")
    parser.add_argument("--retry", action="store_true", help="also run the units that failed")
    parser.add_argument(
        "--drop-ratios", action="store_true", help="with --save, publish even with fewer ratios"
    )
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument(
        "--save", type=Path, metavar="REPORT", help="only copy this report folder into the package"
    )
    ending.add_argument(
        "--rehearse", action="store_true", help="run the control flow on a CPU, measuring nothing"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.save:
        return _save(arguments.save, arguments.drop_ratios)
    if arguments.drop_ratios:
        raise CommandError("--drop-ratios needs --save")
    allowed = stages.STAGE_SECONDS * len(set(arguments.stage)) if arguments.stage else math.inf
    deadline = time.monotonic() + min(60 * arguments.minutes, allowed)
    algorithms, rehearsal = _common.chosen_algorithms(arguments.algorithms), arguments.rehearse
    _common.require_triton()
    if not rehearsal and _common.best_device().type != "cuda":
        raise CommandError("PyTorch finds no GPU; --rehearse runs the control flow without one")
    machine = _describe_machine(rehearsal)
    try:
        ledger = Ledger(arguments.out, machine.environment, rehearsal, algorithms)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot use {arguments.out}: {error}") from error
    say(f"Reporting on {results_file.describe(machine.environment)} to {ledger.folder}")
    # The report has a cache of its own, so the user's can neither sway it nor be changed by it.
    os.environ.update(TOKENSIEVE_CACHE_DIR=str(ledger.cache.resolve()), TOKENSIEVE_IGNORE_CACHE="")

    chosen = arguments.stage or units.STAGES
    if "requests" in chosen and not whole_requests.is_possible():
        say("The stage `requests` is left out, because it needs transformers.")
    planned = units.plan(algorithms, rehearsal, chosen)
    runner = stages.Runner(machine, ledger, say, deadline)
    left = runner.run(planned, again=ledger.failures() if arguments.retry else ())

    failures = ledger.failures()
    for unit, reason in failures.items():
        show(f"FAILED {unit}: {reason.splitlines()[0]}")
    show(
        f"{len(ledger.done)} units done, {len(failures)} failed, {len(left)} left: {ledger.folder}"
    )
    return 1 if failures else 3 if left else 0


def _save(folder: Path, drop_ratios: bool) -> int:
    try:
        copies = save(folder, results_file.FOLDER, store.TABLES, say, drop_ratios)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot save {folder}: {error}") from error
    show("\n".join(f"Saved {path}" for path in copies) or "Nothing was saved.")
    return 0


def _describe_machine(rehearsal: bool) -> units.Machine:
    """Ask a worker process about the GPU, so that this process never holds a context on it."""
    worker = stages.new_worker(interpreter=False)
    try:
        machine: units.Machine = worker.call(units.describe_machine, rehearsal, timeout=120)
    except (WorkerError, TimeoutError) as error:
        raise CommandError(f"cannot use the GPU: {error}") from error
    finally:
        worker.stop()
    return machine
