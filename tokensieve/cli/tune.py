"""Time each kernel's candidate configs on this GPU, and cache the best."""

import argparse
import glob
import math
import tempfile
import time
from fnmatch import fnmatchcase

from tokensieve._console import CommandError, say, show
from tokensieve.autotune import store
from tokensieve.cli import _common, _own_case
from tokensieve.perf.harness import bench, candidates, suite, tune
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import Workload
from tokensieve.perf.output import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_algorithms(parser)
    _own_case.add_arguments(parser, shape=True, tensors=False)
    parser.add_argument(
        "--minutes", type=_common.positive, default=math.inf, help="stop after this long"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--show", action="store_true", help="list the cache, and tune nothing")
    instead.add_argument("--clear", action="store_true", help="empty the cache, and tune nothing")


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    if arguments.clear:
        return _clear(_kernels(arguments.algorithms))
    if arguments.show:
        return _show(_kernels(arguments.algorithms))

    jobs = _jobs(arguments, algorithms)
    meter = _meter()
    try:
        store.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=store.folder()).close()
    except OSError as error:
        raise CommandError(
            f"cannot write to {store.folder()}: {error.strerror}; set TOKENSIEVE_CACHE_DIR"
        ) from error
    if store.is_ignored():
        say("TOKENSIEVE_IGNORE_CACHE is set: processes that have it will not use these entries.")

    deadline, tuned, faults = time.monotonic() + 60 * arguments.minutes, [], []

    def fail(fault: str, _: Exception) -> None:
        faults.append(fault)
        say(f"  FAILED: {fault.splitlines()[0]}")

    for number, (algorithm, workload) in enumerate(jobs, start=1):
        say(f"[{number}/{len(jobs)}] {algorithm}: {workload.name}")
        try:
            for entry in tune.run(suite.load(algorithm), workload, meter, fail, deadline):
                tuned.append(tune.describe(entry))
                say(f"  {entry.place.kernel}: {entry.variant}, {tuned[-1][-1]}")
        except TimeoutError:
            say("The time is up. What is finished is kept, and another run goes on from here.")
            break
        except Exception as error:
            fail(bench.one_line(error), error)
    show(report.table(tune.HEADERS, tuned) if tuned else "Nothing new was tuned.")
    return 1 if faults else 0


def _meter() -> Meter:
    device = _common.best_device()
    if device.type != "cuda":
        raise CommandError("tuning times kernels, and PyTorch finds no GPU")
    _common.prepare_triton(device)
    return Meter(device)


def _jobs(arguments: argparse.Namespace, algorithms: list[str]) -> list[tuple[str, Workload]]:
    if _own_case.is_asked_for(arguments, algorithms):
        return [(algorithms[0], each) for each in _own_case.shaped(arguments, algorithms[0])]
    return [(name, each) for name in algorithms for each in tune.workloads(suite.load(name))]


def _kernels(algorithms: list[str]) -> list[str]:
    """Return patterns for the names of these algorithms' kernels, or one for all kernels."""
    return [x for name in algorithms for x in _kernels_of(name)] if algorithms else ["*"]


def _kernels_of(algorithm: str) -> set[str]:
    """Another package names its kernels as it likes, so they are found by tracing its op."""
    if not suite.is_external(algorithm):
        return {f"{algorithm}.*"}
    definition = suite.load(algorithm)
    workloads = [*definition.workloads, *definition.small()]
    sites = (site for workload in workloads for site in candidates.sites(definition, workload))
    return {glob.escape(site.tunable.name) for site in sites}


def _show(kernels: list[str]) -> int:
    _common.require_triton()
    gpu = tune.gpu_of(_common.best_device())
    rows = [
        [*tune.describe(entry), tune.state(entry, gpu)]
        for entry in store.cached()
        if any(fnmatchcase(entry.place.kernel, pattern) for pattern in kernels)
    ]
    ignored = ", which TOKENSIEVE_IGNORE_CACHE turns off" if store.is_ignored() else ""
    show(f"{len(rows)} entries in {store.folder()}{ignored}")
    if rows:
        show(report.table([*tune.HEADERS, "State"], rows))
    return 0


def _clear(kernels: list[str]) -> int:
    try:
        removed = sum(map(store.clear, kernels))
    except OSError as error:
        raise CommandError(f"cannot clear {store.folder()}: {error.strerror}") from error
    show(f"Removed {removed} entries from {store.folder()}")
    return 0
