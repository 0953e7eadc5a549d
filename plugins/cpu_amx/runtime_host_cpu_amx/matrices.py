"""Packs weights for the kernels, once for each Device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, FLOAT_TYPES, Weight, cache_load, cache_save, progress

from .forms import Form, blocks_for, form_for
from .jit.compiler import source_digest
from .jit.isa import Isa
from .memory import Arena, address

_MOST_THREADS = 4
"""Each holds a whole tensor in memory."""


class Matrices:
    def __init__(self, isa: Isa, threads: int) -> None:
        self._isa, self._threads, self._arena = isa, min(threads, _MOST_THREADS), Arena()
        self._addresses: dict[tuple[Weight, ...], int] = {}
        self._unfilled: list[tuple[Weight, Form, NDArray[np.uint8]]] = []

    def packed(self, *weights: Weight) -> int:
        """Where the panels of some matrices of one format and width will lie end to end, once `fill` has run."""
        if weights not in self._addresses:
            form, blocks = form_for(self._isa, weights[0].format), blocks_for(weights[0].shape[1])
            panels = [blocks_for(weight.shape[0]) for weight in weights]
            whole = self._arena.array(sum(panels) * blocks * form.block_bytes).reshape(-1, blocks, form.block_bytes)
            parts = np.split(whole, np.cumsum(panels)[:-1])
            self._unfilled += ((weight, form, part) for weight, part in zip(weights, parts, strict=True))
            self._addresses[weights] = address(whole)
        return self._addresses[weights]

    def vector(self, values: Weight | float, width: int) -> int:
        array = self._arena.array(blocks_for(width) * BLOCK, np.float32)
        array[:width] = values.floats() if isinstance(values, Weight) else values
        return address(array)

    def fill(self) -> None:
        unfilled, self._unfilled = self._unfilled, []
        with ThreadPoolExecutor(self._threads) as pool:
            jobs = [pool.submit(_pack, *job, self._key(job[0])) for job in unfilled]
            for job in progress(jobs, "Loading weights"):
                job.result()

    def _key(self, weight: Weight) -> str | None:
        """Only quantised weights are cached: packing the others is a copy, which is no slower than reading one."""
        if weight.format in FLOAT_TYPES or weight.identity is None:
            return None
        return f"{source_digest()} {self._isa.name} {weight.identity()}"


def _pack(weight: Weight, form: Form, panels: NDArray[np.uint8], key: str | None) -> None:
    content = panels.reshape(-1).data
    if key is None or cache_load("weights", key, content) is None:
        form.pack(weight.read(), panels)
        if key:
            cache_save("weights", key, content)
