"""What all of a Device's programs share."""

from runtime_host.spec import StateSpace

from .commit import Committer
from .jit.compiler import Compiler
from .jit.isa import Isa
from .matrices import Matrices
from .memory import Arena
from .pools import Pool
from .team import Team


class Workshop:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa, self.compiler = isa, Compiler(isa)
        self.matrices = Matrices(self.compiler, threads)
        self.team = Team(self.compiler, Arena(), threads)
        self.committer = Committer(self.compiler, self.team)
        self.team.chore = self.committer.while_idle
        self._pools: dict[StateSpace, Pool] = {}

    def pool(self, space: StateSpace) -> Pool:
        if space not in self._pools:
            self._pools[space] = Pool(space, self.isa)
            self.committer.pools.append(self._pools[space])
        return self._pools[space]

    def allocate(self, space: StateSpace, pages: int) -> None:
        self.pool(space).allocate(pages)
        self.team.wake()
