"""The Device."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import triton

from runtime_host.spec import Capability, Format, Graph, Habits, LoadError, Options, Program, StateSpace, source_digest

from .builder import OPS
from .gpu import Gpu
from .matrices import PACKED
from .program import CudaProgram
from .workshop import Workshop

RESERVE = 1 << 30
"""Left free for what grows while serving: the feed, captured graphs, and kernels."""


class CudaDevice:
    exact: Capability = True
    ops = OPS
    formats: frozenset[Format] = frozenset({"f16", "bf16", *PACKED})

    def __init__(self, gpu: Gpu, options: Options) -> None:
        digest = source_digest(Path(__file__).parent)
        self.arithmetic_id = f"cuda/{gpu.architecture}/triton-{triton.__version__}/{digest}"
        self._gpu, self._options, self._shop = gpu, options, Workshop(gpu)
        # A step's logits take memory for every row, twice over.
        lanes, rows = (256, 2048) if gpu.memory > 32 << 30 else (64, 512)
        self.habits = Habits(lanes, rows, 1 if options.mem_fraction_static else Habits().pool_share, "bf16")

    def free_bytes(self) -> int:
        free, held = self._gpu.usage()
        allowed = int(self._gpu.memory * (self._options.mem_fraction_static or 1)) - held
        return max(min(free - RESERVE, allowed), 0)

    def page_bytes(self, space: StateSpace) -> int:
        return self._shop.pool(space).page_bytes

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> Program:
        advice, fraction = "Try --quantize q8_0 or q4_0", self._options.mem_fraction_static
        with self._room_for("the model", advice):
            program = CudaProgram(graph, self._shop, most_rows, most_picks, self._options.cuda_graph is not False)
        # Once the pools have filled the share, a later program takes from what lies outside it.
        if fraction and not self._shop.moves and (held := self._gpu.usage()[1] / self._gpu.memory) > fraction:
            raise LoadError(f"The model takes {held:.2g} of the GPU, and mem_fraction_static is {fraction}. {advice}.")
        return program

    def allocate(self, space: StateSpace, pages: int) -> None:
        self._shop.moves += 1
        with self._room_for(f"{pages} pages of state", "Lower --kv-tokens or --max-lanes"):
            self._shop.pool(space).allocate(pages)

    def read_page(self, space: StateSpace, page: int) -> bytes:
        return self._shop.pool(space).read(page)

    def write_page(self, space: StateSpace, page: int, content: bytes) -> None:
        self._shop.pool(space).write(page, content)

    def close(self) -> None:
        """The weights go with the last program that uses them."""
        self._shop.moves += 1
        for pool in self._shop.pools.values():
            pool.allocate(0)

    @contextmanager
    def _room_for(self, what: str, advice: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            size = f"{self._gpu.memory / 2**30:.1f} GiB"
            raise LoadError(f"The GPU's {size} have no room for {what}. {advice}, or free some memory.") from None
