"""The Device."""

from runtime_host.spec import (
    Activation,
    Adapt,
    Angles,
    Capability,
    CausalConv,
    Experts,
    Format,
    Gated,
    GatedDelta,
    Graph,
    Hadamard,
    LayerNorm,
    Op,
    Program,
    RMSNorm,
    Rope,
    Route,
    Sample,
    StateSpace,
    available_bytes,
    available_threads,
)

from .forms.schemes import SCHEMES
from .jit.compiler import source_digest
from .jit.isa import Isa, available
from .program import CpuProgram
from .workshop import Workshop


class CpuDevice:
    exact: Capability = True
    ops: frozenset[type[Op]] = frozenset(
        {RMSNorm, LayerNorm, Hadamard, Angles, Rope, Activation, Gated}
        | {CausalConv, GatedDelta, Route, Experts, Adapt, Sample}
    )
    formats: frozenset[Format] = frozenset({"f32", "f16", "bf16", *SCHEMES})

    def __init__(self, threads: int | None = None, isa: Isa | None = None) -> None:
        isa, threads = isa or available()[0], threads or available_threads()
        self.arithmetic_id = f"cpu_amx/{isa.triple.partition('-')[0]}-{isa.name}/{source_digest()}"
        self._shop = Workshop(isa, threads)

    def free_bytes(self) -> int:
        return available_bytes()

    def page_bytes(self, space: StateSpace) -> int:
        return self._shop.pool(space).page_bytes

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> Program:
        return CpuProgram(graph, self._shop, most_rows, most_picks)

    def allocate(self, space: StateSpace, pages: int) -> None:
        self._shop.allocate(space, pages)

    def read_page(self, space: StateSpace, page: int) -> bytes:
        return self._shop.pool(space).read(page)

    def write_page(self, space: StateSpace, page: int, content: bytes) -> None:
        self._shop.pool(space).write(page, content)

    def close(self) -> None:
        self._shop.team.close()
