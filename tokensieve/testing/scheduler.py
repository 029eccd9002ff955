"""Run a launch's programs side by side, in a seeded order, as a GPU's multiprocessors would.

The stock interpreter runs each program to its end, so no program ever waits for another there.
Here each has a thread, only one thread runs at a time, and a program gives way at every atomic.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue

import numpy as np

from tokensieve.testing.memory import KernelFault

MOST_IDLE_TURNS = 2000


class _Cancelled(BaseException):
    """Unwinds a paused program once another has failed."""


class _Program:
    def __init__(self, body: Callable[[], None]) -> None:
        self.finished = self._cancelled = False
        self._error: BaseException | None = None
        self._may_run: SimpleQueue[None] = SimpleQueue()  # As a semaphore, which is slower.
        self._has_stopped: SimpleQueue[None] = SimpleQueue()
        run = contextvars.copy_context().run  # It holds NumPy's error settings.
        self._thread = threading.Thread(target=run, args=(self._main, body), daemon=True)
        self._thread.start()

    def take_turn(self) -> None:
        self._may_run.put(None)
        self._has_stopped.get()
        if self._error:
            raise self._error

    def pause(self) -> None:
        self._has_stopped.put(None)
        self._wait()

    def cancel(self) -> None:
        self._cancelled = True
        self._may_run.put(None)
        self._thread.join()

    def _wait(self) -> None:
        self._may_run.get()
        if self._cancelled:
            raise _Cancelled

    def _main(self, body: Callable[[], None]) -> None:
        try:
            self._wait()
            body()
        except BaseException as error:
            self._error = error
        self.finished = True
        self._has_stopped.put(None)


class Scheduler:
    """At most `resident` programs have started and not finished. None is ever evicted."""

    def __init__(self, resident: int, random: np.random.Generator) -> None:
        self._resident, self._random = resident, random
        self._idle_turns = 0

    def run(self, bodies: Iterable[Callable[[], None]]) -> None:
        waiting = deque(bodies)
        running: list[_Program] = []
        try:
            while waiting or running:
                while waiting and len(running) < self._resident:
                    running.append(_Program(waiting.popleft()))
                    self.note_progress()
                self._current = running[self._random.integers(len(running))]
                self._current.take_turn()
                if self._current.finished:
                    running.remove(self._current)
                self._idle_turns += 1
                if self._idle_turns > MOST_IDLE_TURNS:
                    raise KernelFault("deadlock: every running program is waiting")
        finally:
            for program in running:
                program.cancel()

    def give_way(self) -> None:
        """Call it from a program. It returns on that program's next turn."""
        self._current.pause()

    def note_progress(self) -> None:
        self._idle_turns = 0
