"""Packs weights for the kernels, once for each Device."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, FLOAT_TYPES, Weight, cache_load, cache_save, progress

from .forms import blocks_for, form_for
from .jit.compiler import Compiler, source_digest
from .kernels.linear import squeezed
from .kernels.squeezing import Squeeze
from .memory import Arena, address

_MOST_THREADS = 4
"""Each holds whole tensors in memory."""

Group = tuple[Weight, ...]
"""Matrices of one format and width, whose panels lie end to end."""


class Matrices:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._compiler, self._isa, self._threads = compiler, compiler.isa, min(threads, _MOST_THREADS)
        self._arena, self._lock = Arena(), threading.Lock()
        self._tables: dict[Group, NDArray[np.int64]] = {}
        self._unfilled: list[Group] = []

    def packed(self, *group: Weight) -> int:
        """The address of the group's table of panels, which `fill` completes."""
        if group not in self._tables:
            self._tables[group] = self._arena.array(1 + sum(blocks_for(weight.shape[0]) for weight in group), np.int64)
            self._unfilled.append(group)
        return address(self._tables[group])

    def vector(self, values: Weight | float, width: int) -> int:
        array = self._arena.array(blocks_for(width) * BLOCK, np.float32)
        array[:width] = values.floats() if isinstance(values, Weight) else values
        return address(array)

    def fill(self) -> None:
        groups, self._unfilled = self._unfilled, []
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                for job in progress([pool.submit(self._fill, group) for group in groups], "Loading weights"):
                    job.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _fill(self, group: Group) -> None:
        table, format, blocks = self._tables[group], group[0].format, blocks_for(group[0].shape[1])
        shape = len(table) - 1, blocks, form_for(self._isa, format).block_bytes
        if not squeezed(self._isa, format):
            with self._lock:
                panels = self._arena.array(math.prod(shape)).reshape(shape)
            self._pack(group, panels)
            table[:] = address(panels) + np.arange(len(table)) * panels.strides[0]
            return
        self._pack(group, panels := np.empty(shape, np.uint8))
        arguments = np.array(Squeeze.Arguments(address(panels), *shape[:2], address(table)), np.int64)
        with self._lock:
            table[0] = address(self._arena.array(panels.size))
            self._compiler.function(Squeeze())(address(arguments), 0, 0)
            self._arena.give_back(int(table[0] + panels.size - table[-1]))

    def _pack(self, group: Group, panels: NDArray[np.uint8]) -> None:
        """Only quantised weights are cached. Packing the others is about as quick as reading a cached copy."""
        ends = np.cumsum([blocks_for(weight.shape[0]) for weight in group])
        for weight, part in zip(group, np.split(panels, ends[:-1]), strict=True):
            identity = None if weight.format in FLOAT_TYPES else weight.identity
            key, content = identity and f"{source_digest()} {self._isa.name} {identity()}", part.reshape(-1).data
            if not key or cache_load("weights", key, content) is None:
                form_for(self._isa, weight.format).pack(weight.read(), part)
                if key:
                    cache_save("weights", key, content)
