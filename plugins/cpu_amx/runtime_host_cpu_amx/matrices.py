"""Packs weights for the kernels, and keeps them on disk for the next start."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, Weight, cache_load, cache_save, progress

from .forms import blocks_for, form_for
from .jit.compiler import Compiler, source_digest
from .kernels.linear import squeezed
from .kernels.squeezing import Squeeze
from .memory import Arena, address

_MOST_THREADS = 4
"""Each holds whole tensors in memory."""

Group = tuple[Weight, ...]
"""Matrices of one format and width, whose panels lie end to end."""


class _Packed(NamedTuple):
    panels: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    """Of each panel, and of the last one's end."""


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
        identities = [weight.identity() for weight in group if weight.identity]
        key = f"{source_digest()} {self._isa.name} {identities}" if len(identities) == len(group) else None
        if not key or not (packed := self._cached(key)):
            packed = self._pack(group)
            if key:
                cache_save("weights", f"{key} offsets", packed.offsets.tobytes())
                cache_save("weights", key, packed.panels.data)
        self._tables[group][:] = address(packed.panels) + packed.offsets

    def _cached(self, key: str) -> _Packed | None:
        if (stored := cache_load("weights", f"{key} offsets")) is None:
            return None
        offsets = np.frombuffer(stored, np.int64)
        with self._lock:
            panels = self._arena.array(int(offsets[-1]))
        return None if cache_load("weights", key, panels.data) is None else _Packed(panels, offsets)

    def _pack(self, group: Group) -> _Packed:
        form, squeezing = form_for(self._isa, group[0].format), squeezed(self._isa, group[0].format)
        ends, blocks = np.cumsum([blocks_for(weight.shape[0]) for weight in group]), blocks_for(group[0].shape[1])
        offsets = np.arange(ends[-1] + 1) * (blocks * form.block_bytes)
        with self._lock:
            plain = np.empty(offsets[-1], np.uint8) if squeezing else self._arena.array(int(offsets[-1]))
        for weight, part in zip(group, np.split(plain.reshape(-1, blocks, form.block_bytes), ends[:-1]), strict=True):
            form.pack(weight.read(), part)
        if not squeezing:
            return _Packed(plain, offsets)
        arguments = np.array(Squeeze.Arguments(address(plain), ends[-1], blocks, address(offsets)), np.int64)
        with self._lock:
            panels = self._arena.array(len(plain))
            offsets[0] = address(panels)
            self._compiler.function(Squeeze())(address(arguments), 0, 0)
            offsets -= address(panels)
            self._arena.give_back(len(plain) - int(offsets[-1]))
        return _Packed(panels[: offsets[-1]], offsets)
