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
        for kind, part in groupby(planned, _kind_of_process):
            # A process takes seconds to start, so the first one serves stage after stage.
            interpreter = self.ledger.rehearsal and kind != "offline"
            workers = [new_worker(interpreter) for _ in range(MOST_WORKERS)]
            try:
                for stage, group in groupby(part, lambda unit: unit.stage):
                    if todo := [unit for unit in group if self._is_due(unit, planned, again)]:
                        count = min(_workers(stage, self.machine), len(todo))
                        left += self._run_stage(todo, workers[:count])
            finally:
                workers[0].stop()
        return left

    def _is_due(self, unit: Unit, planned: Collection[Unit], again: Collection[Unit]) -> bool:
        """Once the first user of its code is done, a unit compiles only for others in this run."""
        done = self.ledger.done
        users = [Unit(x, unit.algorithm, unit.name) for x in units.AHEAD.get(unit.stage, ())]
        if users and users[0] in done:
            return any(x in planned and self._is_due(x, planned, again) for x in users)
        return unit not in done or unit in again

    def _run_stage(self, todo: list[Unit], workers: list[Worker]) -> list[Unit]:
        """A unit that runs out of memory beside other workers gets the GPU alone afterwards."""
        waiting, finished, crowded = deque(todo), set[Unit](), list[Unit]()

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
                elif result and len(workers) > 1 and "OutOfMemoryError" in result.get("error", ""):
                    crowded.append(unit)
                    self.progress(f"{unit}: needs more memory, and runs alone after the others")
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
        left = [unit for unit in todo if unit not in finished and unit not in crowded]
        return left + (self._run_stage(crowded, workers[:1]) if crowded else [])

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


def _kind_of_process(unit: Unit) -> str:
    """A process that has built a model ends with its stage, which frees the model's memory."""
    return "offline" if unit.stage in units.OFFLINE else "model" if unit.stage == "requests" else ""


def _workers(stage: str, machine: Machine) -> int:
    cores = len(os.sched_getaffinity(0))
    if stage in units.OFFLINE:
        return cores
    if stage in (*units.CHECKS, "inductor"):  # Most of their time is compiles.
        return max(min(cores, machine.memory_bytes // BYTES_PER_WORKER), 1)
    return 1
