"""The rows that hold each op's result. A buffer is used again once nothing reads it, to stay in the cache."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from runtime_host.spec import BLOCK, Floats

from .forms import MOST_TILE_ROWS, blocks_for
from .jit.code import LINE
from .kernels.rows import Rows
from .memory import Arena, address


@dataclass(eq=False)
class Buffer:
    array: Floats
    picked: bool
    readers: int = 0

    def rows(self, column: int = 0) -> Rows:
        return Rows(address(self.array) + column * 4, self.array.strides[0] if len(self.array) > 1 else 0)


class Buffers:
    """A buffer is reused only with the same shape and rows, so threads on different rows never meet in it."""

    def __init__(self, arena: Arena, most_rows: int, most_picks: int) -> None:
        """With no rows, each buffer is a single row that stands for all."""
        self._arena = arena
        self._heights = [-(-rows // MOST_TILE_ROWS) * MOST_TILE_ROWS or 1 for rows in (most_rows, most_picks)]
        self._spare: dict[tuple[int, bool], list[Buffer]] = defaultdict(list)

    def take(self, width: int, picked: bool, readers: int, fresh: bool = False) -> Buffer:
        # The extra line keeps rows from all falling on the same cache sets.
        columns, height = blocks_for(width) * BLOCK + LINE // 4, self._heights[picked]
        if fresh or not self._spare[columns, picked]:
            array = self._arena.array(height * columns, np.float32).reshape(height, columns)
            return Buffer(array, picked, readers)
        buffer = self._spare[columns, picked].pop()
        buffer.readers = readers
        return buffer

    def read(self, buffer: Buffer) -> None:
        buffer.readers -= 1
        if not buffer.readers:
            self._spare[buffer.array.shape[1], buffer.picked].append(buffer)
