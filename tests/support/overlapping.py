"""A Device whose steps can overlap. It runs each only when its result is asked for."""

import copy

from runtime_host.spec import Habits
from runtime_host_cpu_amx.device import CpuDevice


class Lazy:
    def __init__(self, program, depths):
        self._program, self._depths, self._queued, self._drawn = program, depths, 0, ()

    def __call__(self, batch):
        return self._program(batch)

    def start(self, batch):
        self._queued += 1
        self._depths.append(self._queued)
        batch = copy.deepcopy(batch)

        def wait():
            batch.tokens = [self._drawn[~token].token if token < 0 else token for token in batch.tokens]
            result = self._program(batch)
            self._queued, self._drawn = self._queued - 1, result.drawn
            return result

        return wait


class LazyDevice(CpuDevice):
    habits = Habits(lanes=5, tick_rows=64)

    def __init__(self):
        super().__init__(1)
        self.depths = []

    def compile(self, *arguments):
        return Lazy(super().compile(*arguments), self.depths)
