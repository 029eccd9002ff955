"""Run a stage's units, side by side where they time nothing, until it is done or its time is up."""

import functools
import os
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tokensieve.perf import proof
from tokensieve.perf.gpu_report import units
from tokensieve.perf.gpu_report.ledger import Ledger
from tokensieve.perf.gpu_report.units import Machine, Unit
from tokensieve.perf.gpu_report.workers import Worker, WorkerError

STAGE_SECONDS, UNIT_SECONDS = 500.0, 200.0
BYTES_PER_CHECKER = 20 * 10**9  # The cases beyond 2³¹ elements take most of this.


def new_worker(interpreter: bool) -> Worker:
    return Worker(functools.partial(_set_up, interpreter))


def _set_up(interpreter: bool) -> None:
    proof.set_interpreter(interpreter)
    if not interpreter:
        from tokensieve.perf.proof.recorder import hash_kernels_in_order

        hash_kernels_in_order()


def run(
    todo: Sequence[Unit],
    machine: Machine,
    ledger: Ledger,
    progress: Callable[[str], None],
    *,
    rehearsal: bool,
    seconds: float = STAGE_SECONDS,
) -> list[Unit]:
    """`todo` are units of one stage. Returns those that did not fit."""
    deadline, stage = time.monotonic() + seconds, todo[0].stage
    waiting = queue.SimpleQueue[Unit]()
    for unit in todo:
        waiting.put(unit)
    finished = set[Unit]()

    def drain(worker: Worker) -> None:
        while (left := deadline - time.monotonic()) > 0:
            try:
                unit = waiting.get_nowait()
            except queue.Empty:
                return
            limit = min(left, UNIT_SECONDS)
            try:
                result = worker.call(units.perform, unit, machine.target, rehearsal, timeout=limit)
            except (WorkerError, TimeoutError) as error:
                if time.monotonic() >= deadline:  # It was cut short, and has not failed.
                    return
                result = {"error": str(error), "wrong": False}
            if result.pop("restart", False):
                worker.stop()
            ledger.record(unit, result)
            finished.add(unit)
            verdict = result.get("error", "done").splitlines()[0]
            progress(f"[{len(finished)}/{len(todo)}] {unit}: {verdict}")

    count = min(_workers(stage, machine), len(todo))
    workers = [new_worker(rehearsal and stage != "compile") for _ in range(count)]
    with ThreadPoolExecutor(count) as threads:
        try:
            list(threads.map(drain, workers))
        finally:
            deadline = 0  # After an interrupt, no thread starts another unit or blames this one.
            for worker in workers:
                worker.stop()
    return [unit for unit in todo if unit not in finished]


def _workers(stage: str, machine: Machine) -> int:
    cores = len(os.sched_getaffinity(0))
    if stage == "compile":
        return min(cores, 16)
    if stage == "parity":  # Most of a case's time is its compiles.
        return max(min(cores, machine.memory_bytes // BYTES_PER_CHECKER), 1)
    return 1
