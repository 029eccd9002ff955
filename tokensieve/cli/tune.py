"""Time each kernel's candidate configs on this GPU, and cache the best."""

import argparse
import math
import re
import tempfile
import time

import torch

from tokensieve.autotune import store
from tokensieve.cli import _common
from tokensieve.cli._common import CommandError, say
from tokensieve.perf.harness import bench, suite, tune
from tokensieve.perf.harness.meter import Meter
from tokensieve.perf.harness.suite import Suite, Workload
from tokensieve.perf.output import report

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_algorithms(parser)
    parser.add_argument(
        "--shape",
        action="append",
        help="tune one algorithm for this shape, such as 64x256x4096; may be repeated",
    )
    parser.add_argument("--dtype", choices=DTYPES, help="of --shape (default: bfloat16)")
    parser.add_argument(
        "--minutes", type=_common.positive, default=math.inf, help="stop after this long"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--show", action="store_true", help="list the cache, and tune nothing")
    instead.add_argument("--clear", action="store_true", help="empty the cache, and tune nothing")


def run(arguments: argparse.Namespace) -> int:
    algorithms = _common.chosen_algorithms(arguments.algorithms)
    if arguments.clear:
        return _clear(arguments.algorithms)
    if arguments.show:
        return _show(algorithms)

    jobs = _jobs(algorithms, arguments.shape, arguments.dtype)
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

    for number, (algorithm, definition, workload) in enumerate(jobs, start=1):
        say(f"[{number}/{len(jobs)}] {algorithm}: {workload.name}")
        try:
            for entry in tune.run(definition, workload, meter, fail, deadline):
                tuned.append(tune.describe(entry))
                say(f"  {entry.place.kernel}: {entry.variant}, {tuned[-1][-1]}")
        except TimeoutError:
            say("The time is up. What is finished is kept, and another run goes on from here.")
            break
        except Exception as error:
            fail(bench.one_line(error), error)
    print(report.table(tune.HEADERS, tuned) if tuned else "Nothing new was tuned.")
    return 1 if faults else 0


def _meter() -> Meter:
    device = _common.best_device()
    if device.type != "cuda":
        raise CommandError("tuning times kernels, and PyTorch finds no GPU")
    _common.prepare_triton(device)
    return Meter(device)


def _jobs(
    algorithms: list[str], shapes: list[str] | None, dtype: str | None
) -> list[tuple[str, Suite, Workload]]:
    suites = {algorithm: suite.load(algorithm) for algorithm in algorithms}
    if not shapes:
        if dtype:
            raise CommandError("--dtype needs --shape")
        return [(name, each, w) for name, each in suites.items() for w in tune.workloads(each)]
    if len(suites) != 1:
        raise CommandError("--shape needs exactly one algorithm")
    ((name, definition),) = suites.items()
    workloads: list[Workload] = []
    for text in shapes:
        sizes = re.split("[x×,]", text.lower())
        if len(sizes) != len(definition.small_shape) or not all(
            size.strip().isdecimal() and int(size) > 0 for size in sizes
        ):
            raise CommandError(f"--shape for {name} is {definition.dimensions}, got {text!r}")
        workloads += definition.shaped(tuple(map(int, sizes)), DTYPES[dtype or "bfloat16"])
    return [(name, definition, workload) for workload in workloads]


def _show(algorithms: list[str]) -> int:
    _common.require_triton()
    rows = [
        [*tune.describe(entry), "current" if tune.is_current(entry) else "outdated"]
        for entry in store.cached()
        if entry.place.kernel.partition(".")[0] in algorithms
    ]
    ignored = ", which TOKENSIEVE_IGNORE_CACHE turns off" if store.is_ignored() else ""
    print(f"{len(rows)} entries in {store.folder()}{ignored}")
    if rows:
        print(report.table([*tune.HEADERS, "State"], rows))
    return 0


def _clear(algorithms: list[str]) -> int:
    try:
        removed = (
            sum(store.clear(f"{name}.") for name in algorithms) if algorithms else store.clear()
        )
    except OSError as error:
        raise CommandError(f"cannot clear {store.folder()}: {error.strerror}") from error
    print(f"Removed {removed} entries from {store.folder()}")
    return 0
