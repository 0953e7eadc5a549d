"""What all of a Device's programs share."""

from runtime_host.spec import StateSpace

from .jit.compiler import Compiler
from .jit.isa import Isa
from .matrices import Matrices
from .pools import Pool


class Workshop:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa, self.compiler = isa, Compiler(isa)
        self.matrices = Matrices(self.compiler, threads)
        self._pools: dict[StateSpace, Pool] = {}

    def pool(self, space: StateSpace) -> Pool:
        if space not in self._pools:
            self._pools[space] = Pool(space, self.isa)
        return self._pools[space]
