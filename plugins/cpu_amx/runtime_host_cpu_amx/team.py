"""The threads that run a step. Helpers wait in native code between steps, and sleep when steps stop coming."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np

from .jit.code import WORD
from .jit.compiler import Compiler
from .kernels.driver import APART, CLAIMS, GATE, Crew, Helper, Leader
from .memory import Arena, address

_GIVE_WAY = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


class Team:
    def __init__(self, compiler: Compiler, arena: Arena, threads: int) -> None:
        self.threads = threads
        self._compiler = compiler  # It owns the code that the helpers run.
        self._lead, self._help = compiler.function(Leader()), compiler.function(Helper())
        self._shared = arena.array((CLAIMS + APART * threads) // WORD, np.int64, align=APART)
        self._address = address(self._shared)
        self._crew = Crew(threads, 0, 0, 0, 0, _GIVE_WAY)
        self._shared[: len(self._crew)] = self._crew
        self.chore: Callable[[], bool] = lambda: False
        """What a helper does before it sleeps, a little at a time, for as long as this returns true."""
        self._alarm, self._asleep, self._closed = threading.Condition(), 0, False
        self._helpers = [threading.Thread(target=self._serve, args=(n,), daemon=True) for n in range(1, threads)]
        for helper in self._helpers:
            helper.start()

    def crew(self, phases: int, count: int, scratch: int, scratch_bytes: int) -> Crew:
        return Crew(self.threads, phases, count, scratch, scratch_bytes, _GIVE_WAY)

    def run(self, crew: Crew) -> None:
        if crew is not self._crew:
            self._shared[: len(crew)] = self._crew = crew
        if self._asleep:
            self.wake()
        self._lead(self._address, 0, 0)

    def close(self) -> None:
        self._closed = True
        self.wake()
        for helper in self._helpers:
            helper.join()

    def wake(self) -> None:
        with self._alarm:
            self._asleep = 0
            self._alarm.notify_all()

    def _serve(self, thread: int) -> None:
        while not self._closed:
            self._help(self._address, thread, 0)
            if (gate := self._shared[GATE // WORD]) & 1:
                continue  # A step began while it waited for the GIL, and nobody knew to wake it.
            while thread == 1 and not self._closed and gate == self._shared[GATE // WORD] and self.chore():
                pass
            with self._alarm:
                if not self._closed and gate == self._shared[GATE // WORD]:
                    self._asleep += 1
                    self._alarm.wait()
