"""What every form provides, and the register tile behind every product: of weights, of keys and of values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK

from ..jit.code import LINE, Code
from ..jit.isa import Isa
from ..jit.values import Number, Value, Variable

MOST_TILE_ROWS = 32
"""A tile may compute more rows than it is asked for, so rows need room up to a multiple of this."""

Sums = list[list[Variable]]
"""A tile's running totals: for each row, `Form.vectors` registers of outputs."""


def blocks_for(count: int) -> int:
    return -(-count // BLOCK)


def padded(matrix: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    if matrix.shape == (rows, columns):
        return np.ascontiguousarray(matrix)
    return np.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))


class Form:
    steps: int
    """How many parts `multiply` takes a block in."""
    block_bytes: int
    row_bytes: int
    """Of one encoded block of one row."""
    tile_rows: int
    floats: tuple[int, np.dtype[Any]]
    """Where a block's floating-point numbers begin, and their type."""

    def __init__(self, isa: Isa) -> None:
        self.vectors = 4 if isa.lanes == 4 and isa.registers == 32 else 2
        self.columns = self.vectors * isa.lanes
        """How many of a panel's outputs one tile covers."""

    @property
    def heights(self) -> Sequence[int]:
        """The numbers of rows that have code of their own."""
        return range(1, self.tile_rows + 1)

    def group_rows(self, rows: Value) -> Value:
        """How many of a batch's rows go in each group. Even groups leave no short tile to wait on its own results."""
        return (rows - 1) // ((rows - 1) // self.tile_rows + 1) + 1

    def encoded(self, base: Value, row: Value, group_rows: Number, blocks: int, block: Number = 0) -> Value:
        """Where one of a row's `blocks` blocks lies."""
        return base + ((row // group_rows * blocks + block) * self.tile_rows + row % group_rows) * self.row_bytes

    def block(self, panel: Value, index: Value) -> Value:
        """One of a panel's blocks, as `multiply` and `output` take it."""
        return panel + index * self.block_bytes

    def prepared(self, k: Code) -> AbstractContextManager[None]:
        """Tiles are used within this."""
        return nullcontext()

    def tiles(self, k: Code, rows: Value) -> Iterator["Tile"]:
        """The tiles that cover a panel's outputs, for up to `tile_rows` rows."""
        for height in k.cases(rows, self.heights):
            for column in [k.number(0)] if self.columns == BLOCK else k.range(0, BLOCK, self.columns):
                yield self.tile(k, height, column)

    def tile(self, k: Code, height: int, column: Value) -> "Tile":
        return Tile(k, self, height, column)

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        """Lay out a matrix as `Weight.read` gives it in `out`, of shape (panels, blocks, block_bytes)."""
        raise NotImplementedError

    def encode(self, k: Code, x: Value, address: Value) -> None:
        """Write a block of a row's floats as `multiply` wants them."""
        raise NotImplementedError

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        """Add one block's products to a tile that starts at output `column`. Calls `between` once a step."""
        raise NotImplementedError

    def output(self, k: Code, block: Value, column: Value) -> Value:
        """One output's weights in a block, as floats."""
        raise NotImplementedError

    def set_output(self, k: Code, block: Value, column: Value, x: Value) -> None:
        """Write one output's weights in a block."""
        raise NotImplementedError

    def set_input(self, k: Code, block: Value, index: Value, x: Value) -> None:
        """Write one input's weights in a block, for all its outputs."""
        raise NotImplementedError


class Tile:
    """Some rows by `form.columns` outputs, held in registers."""

    def __init__(self, k: Code, form: Form, height: int, column: Value) -> None:
        self.k, self.form, self.height, self.column = k, form, height, column
        self.clear()

    def clear(self) -> None:
        self._sums = [
            [self.k.variable(0.0, self.k.isa.lanes) for _ in range(self.form.vectors)] for _ in range(self.height)
        ]

    def add(self, x: Value, index: Number, block: Value, ahead: Variable, pace: Number = LINE) -> None:
        """Multiply the rows' block number `index` by a block of a panel.

        Meanwhile it prefetches at `ahead`, and moves that on by `pace` for each cache line that it reads.
        """
        form = self.form
        lines, steps = -(-form.block_bytes * form.columns // (BLOCK * LINE)), iter(range(form.steps))

        def prefetch() -> None:
            step = next(steps)
            for _ in range(lines * step // form.steps, lines * (step + 1) // form.steps):
                self.k.prefetch(ahead)
                ahead.set(ahead + pace)

        self.multiply(x + index * (form.tile_rows * form.row_bytes), block, prefetch)

    def multiply(self, x: Value, block: Value, between: Callable[[], None]) -> None:
        self.form.multiply(self.k, self._sums, x, block, self.column, between)

    def store(self, out: Value, stride: Number) -> None:
        """Write the totals, given where the first row's outputs for this panel begin."""
        for row, totals in enumerate(self._sums):
            for vector, total in enumerate(totals):
                self.k.store(total, out + row * stride + (self.column + vector * self.k.isa.lanes) * 4)
