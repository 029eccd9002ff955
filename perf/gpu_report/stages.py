"""Run the units in order until the time is up. Units that time nothing may run in parallel."""

import functools
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

from tokensieve.perf.gpu_report import units
from tokensieve.perf.gpu_report.ledger import Ledger
from tokensieve.perf.gpu_report.units import Json, Machine, Unit
from tokensieve.perf.gpu_report.workers import Worker, WorkerError
from tokensieve.testing import processes

STAGE_SECONDS, UNIT_SECONDS = 500.0, 200.0
MOST_WORKERS = 16
BYTES_PER_WORKER = 20 * 10**9  # The cases beyond 2³¹ elements take most of this.


def new_worker(interpreter: bool) -> Worker:
    return Worker(functools.partial(_set_up, interpreter))


def _set_up(interpreter: bool) -> None:
    processes.set_interpreter(interpreter)
    if not interpreter:
        from tokensieve.testing.recorder import hash_kernels_in_order

        hash_kernels_in_order()


@dataclass
class Runner:
    machine: Machine
    ledger: Ledger
    progress: Callable[[str], None]
    deadline: float
    """The time at which to stop, on the clock of `time.monotonic`."""

    def run(self, planned: Sequence[Unit], again: Collection[Unit] = ()) -> list[Unit]:
        """Run the unfinished units and those in `again`, and return any that did not fit."""
        left = []
        for offline, part in groupby(planned, lambda unit: unit.stage in units.OFFLINE):
            # A process takes seconds to start, so the first one serves stage after stage.
            interpreter = self.ledger.rehearsal and not offline
            workers = [new_worker(interpreter) for _ in range(MOST_WORKERS)]
            try:
                for stage, group in groupby(part, lambda unit: unit.stage):
                    if todo := [u for u in group if u not in self.ledger.done or u in again]:
                        count = min(_workers(stage, self.machine), len(todo))
                        left += self._run_stage(todo, workers[:count])
            finally:
                workers[0].stop()
        return left

    def _run_stage(self, todo: list[Unit], workers: list[Worker]) -> list[Unit]:
        waiting, finished = deque(todo), set[Unit]()

        def drain(worker: Worker) -> None:
            while time.monotonic() < self.deadline:
                try:
                    unit = waiting.popleft()
                except IndexError:
                    return
                result = self._attempt(unit, worker)
                if result and result.get("paused"):
                    waiting.append(unit)
                    self.progress(f"{unit}: goes on after the others")
                elif result:
                    self.ledger.record(unit, result)
                    finished.add(unit)
                    verdict = result.get("error", "done").partition("\n")[0]
                    self.progress(f"[{len(finished)}/{len(todo)}] {unit}: {verdict}")

        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                list(threads.map(drain, workers))
            except BaseException:
                self.deadline = 0  # So that no thread starts another unit, or blames this one.
                workers[0].stop()
                raise
            finally:
                for worker in workers[1:]:
                    worker.stop()
                self.ledger.publish()
        return [unit for unit in todo if unit not in finished]

    def _attempt(self, unit: Unit, worker: Worker) -> Json | None:
        """Run one unit and return its result, or None if it does not fit in the time that is left.

        A unit that was cut short before is started only if it can now have twice as long.
        """
        start = time.monotonic()
        limit = min(self.deadline - start, UNIT_SECONDS)
        if limit < min(2 * self.ledger.cut_short.get(unit, 0), UNIT_SECONDS):
            self.progress(f"{unit}: passed over, as it needs more time than is left")
            return None
        try:
            result: Json = worker.call(
                units.perform, unit, self.machine.target, self.ledger.rehearsal, timeout=limit
            )
        except (WorkerError, TimeoutError) as error:
            if time.monotonic() < self.deadline:
                return {"error": str(error), "wrong": False}
            self.ledger.record_cut(unit, time.monotonic() - start)
            return None
        if result.pop("restart", False):
            worker.stop()
        return result


def _workers(stage: str, machine: Machine) -> int:
    cores = len(os.sched_getaffinity(0))
    if stage in units.OFFLINE:
        return cores
    if stage in ("parity", "inductor"):  # Most of their time is compiles.
        return max(min(cores, machine.memory_bytes // BYTES_PER_WORKER), 1)
    return 1
