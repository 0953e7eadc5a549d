"""Everything that kernels know of a batch: tables of 32-bit words, which go to the GPU in one copy.

The words begin with an entry for each table: how many records it has, and how far past the entry they lie.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runtime_host.spec import Batch

from .gpu import Gpu
from .steps import Place, Shape, ceil_power

Tables = Mapping[str, NDArray[Any]]
"""A table is int32 or float64, and has a record in each row."""
_ALIGN = 4
_FIRST_WORDS = 1 << 16


class Feed:
    def __init__(self, gpu: Gpu) -> None:
        self.sources: dict[Hashable, Callable[[Batch], Tables]] = {}
        """What makes the tables. Ops that need the same ones give the same key."""
        self.batch = Batch(())
        self.moves = 0
        """How often the tables have moved to larger memory."""
        self._gpu = gpu
        self._entries: dict[str, Place] = {}
        self._gridded: dict[str, None] = {}
        self._words = gpu.empty(0, torch.int32)

    def __getitem__(self, name: str) -> Place:
        """The entry of a table whose length decides a grid, and so is part of the Shape."""
        self._gridded[name] = None
        return self.data(name)

    def data(self, name: str) -> Place:
        """The entry of a table that may have any length within one Shape."""
        return self._entries.setdefault(name, Place())

    def write(self, batch: Batch) -> Shape:
        self.batch = batch
        tables = {name: table for source in self.sources.values() for name, table in source(batch).items()}
        counts = {name: len(tables[name]) for name in self._entries}
        parts = [tables[name].reshape(-1).view(np.int32) for name in self._entries]
        words = np.empty(sum(map(len, parts)) + 2 * _ALIGN * len(parts), np.int32)
        end = _ALIGN * len(parts)
        for index, (count, part) in enumerate(zip(counts.values(), parts, strict=True)):
            entry, start = _ALIGN * index, end + -end % _ALIGN
            words[entry], words[entry + 1], end = count, start - entry, start + len(part)
            words[start:end] = part
        if end > len(self._words):
            self._words = self._gpu.empty(max(2 * end, _FIRST_WORDS), torch.int32)
            self.moves += 1
            for index, place in enumerate(self._entries.values()):
                place.tensor = self._words[_ALIGN * index :]
        self._gpu.send(words[:end], self._words[:end])
        return {name: ceil_power(counts[name]) for name in self._gridded}


def ints(records: object) -> NDArray[np.int32]:
    return np.array(records, np.int32)


def row_tables(batch: Batch) -> Tables:
    """The table of rows holds their positions."""
    positions = [at for segment in batch.segments for at in range(segment.position, segment.position + segment.rows)]
    return {"rows": ints(positions), "tokens": ints(batch.tokens), "picks": ints(batch.picks)}
