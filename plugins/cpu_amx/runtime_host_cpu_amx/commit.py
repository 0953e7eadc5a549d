"""Gets the system to back a pool's memory just ahead of its use.

A first touch stops one thread while the rest wait for it, and in a virtual machine that can be a sixth of a prefill.
So the threads touch new memory together, and an idle one prepares a reserve.
"""

from dataclasses import dataclass

import numpy as np

from .jit.code import Code
from .jit.compiler import Compiler
from .jit.values import I64, Value
from .kernels.driver import Call, Phase
from .memory import HUGE_PAGE, SYSTEM_PAGE, Arena, address
from .pools import Pool
from .team import Team

RESERVE_BYTES = 96 << 20


@dataclass(frozen=True)
class Touch:
    """A task is one huge page, counted from the address in its one argument. It changes no content."""

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        start = k.load(I64, arguments) + task * HUGE_PAGE
        for at in k.range(start, start + HUGE_PAGE, SYSTEM_PAGE):
            k.atomic_replace(at, k.number(1), k.number(1))


class Committer:
    def __init__(self, compiler: Compiler, team: Team) -> None:
        self._team, self._touch, self._arena = team, compiler.function(Touch()), Arena()
        self._job = self._arena.array(2, np.int64)
        call = self._arena.words(Call(compiler.address(Touch()), address(self._job)))
        self._crew = team.crew(self._arena.words(Phase(address(self._job[1:]), 1, call, 1)), 1, 0, 0)
        self.pools: list[Pool] = []

    def before_step(self) -> None:
        for pool in self.pools:
            if pool.committed < pool.wanted:
                start = pool.committed
                end = min(max(pool.wanted, start + 2 * self._team.threads * HUGE_PAGE), pool.pages.size)
                count = -(-(end - start) // HUGE_PAGE)
                self._job[:], pool.committed = (pool.address + start, count), start + count * HUGE_PAGE
                self._team.run(self._crew)

    def while_idle(self) -> bool:
        """Do a little, and say whether there was anything to do. Meeting a step only touches some memory twice."""
        for pool in self.pools:
            pages, start = pool.pages, pool.committed  # Holding the pages keeps them mapped.
            if start < min(pool.wanted + RESERVE_BYTES, pages.size):
                pool.committed, argument = start + HUGE_PAGE, np.array([address(pages) + start])
                self._touch(address(argument), 0, 0)
                return True
        return False
