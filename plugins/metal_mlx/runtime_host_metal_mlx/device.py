"""The Device."""

from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from runtime_host.spec import Capability, Graph, Program, StateSpace, available_bytes, source_digest

from .matrices import FORMATS, Matrices, on_gpu
from .pools import Pool, pool_for
from .program import OPS, MlxProgram


class MlxDevice:
    exact: Capability = "MLX chooses its kernels by the batch's shape, so a row's last bits depend on its neighbours."
    ops = OPS
    formats = FORMATS
    rounds_results = True

    def __init__(self, fused: bool | None = None) -> None:
        """`fused` is how a GPU runs: runs of elementwise ops are compiled, and attention is in the keys' own type.

        On a CPU, MLX would need a C++ compiler for the first, and would round the scores in the second.
        """
        self._fused = on_gpu() if fused is None else fused
        self._pools: dict[StateSpace, Pool] = {}
        self._matrices = Matrices()
        self._working_set = int(mx.device_info().get("max_recommended_working_set_size", 0))
        if self._working_set:
            mx.set_wired_limit(self._working_set)  # Or macOS pages the weights out between requests.

    @property
    def arithmetic_id(self) -> str:
        kind = f"{mx.device_info()['architecture']}{'-fused' * self._fused}"
        return f"metal_mlx/{kind}/mlx-{version('mlx')}/{source_digest(Path(__file__).parent)}"

    def free_bytes(self) -> int:
        mx.clear_cache()
        free = available_bytes()
        return max(0, min(free, self._working_set - mx.get_active_memory())) if self._working_set else free

    def page_bytes(self, space: StateSpace) -> int:
        return pool_for(space, 0).page_bytes

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> Program:
        return MlxProgram(graph, self._pools, self._matrices, self._fused)

    def allocate(self, space: StateSpace, pages: int) -> None:
        self._pools[space] = pool_for(space, pages)

    def read_page(self, space: StateSpace, page: int) -> bytes:
        return self._pools[space].read(page)

    def write_page(self, space: StateSpace, page: int, content: bytes) -> None:
        self._pools[space].write(page, content)

    def close(self) -> None:
        mx.synchronize()
        self._pools.clear()
        mx.clear_cache()
