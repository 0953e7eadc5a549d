"""Products on Intel's AMX tile registers, of 16 rows by 64 bytes. They read the same panels as the vector forms."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from runtime_host.spec import BLOCK, Format

from ..jit.code import LINE, WORD, Code
from ..jit.isa import Isa
from ..jit.values import I8, I32, Number, Value
from .base import Tile
from .floats import FloatForm
from .quantised import QuantisedForm

ROWS = 16
_STEP_BYTES = BLOCK * 4
"""Of a panel's step, which is one row of two tile registers side by side."""


def _instruction(k: Code, name: str, *registers: int, at: Value | None = None, stride: Number | None = None) -> None:
    operands = [k.number(register, element=I8) for register in registers]
    operands += [] if at is None else [k.pointer(at)]
    operands += [] if stride is None else [k.number(stride)]
    k.intrinsic(f"llvm.x86.{name}", ir.VoidType(), *operands)


@contextmanager
def _configured(k: Code, shapes: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Give each register its (rows, bytes a row). Each task does so, since the shapes belong to the thread."""
    rows, widths = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    palette, record = 1, k.stack(LINE)
    for index, word in enumerate(struct.unpack("<8q", struct.pack("<B15x16H16B", palette, *widths, *rows))):
        k.store(k.number(word), record + index * WORD)
    _instruction(k, "ldtilecfg", at=record)
    yield
    _instruction(k, "tilerelease")


class AmxFloatForm(FloatForm):
    """bf16. AMX rounds in its own way, so it takes every number of rows, even one."""

    heights = (ROWS, 2 * ROWS)

    def __init__(self, isa: Isa) -> None:
        super().__init__(isa, "bf16")
        self.tile_rows = 2 * ROWS

    def group_rows(self, rows: Value) -> Value:
        return rows.like(self.tile_rows)

    @contextmanager
    def prepared(self, k: Code) -> Iterator[None]:
        with _configured(k, [(ROWS, LINE)] * 8):
            yield

    def tile(self, k: Code, height: int, column: Value) -> Tile:
        return _FloatTile(k, self, height, column)


class _FloatTile(Tile):
    """Registers 0 to 3 hold the totals, 4 and 5 the rows, and 6 and 7 the weights."""

    def clear(self) -> None:
        for total in range(2 * self.height // ROWS):
            _instruction(self.k, "tilezero", total)

    def multiply(self, x: Value, block: Value, between: Callable[[], None]) -> None:
        for _ in range(self.form.steps):
            between()
        for side in range(2):
            _instruction(self.k, "tileloadd64", 6 + side, at=block + side * LINE, stride=_STEP_BYTES)
        for half in range(self.height // ROWS):
            _instruction(self.k, "tileloadd64", 4 + half, at=x + half * ROWS * LINE, stride=LINE)
            for side in range(2):
                _instruction(self.k, "tdpbf16ps", 2 * half + side, 4 + half, 6 + side)

    def store(self, out: Value, stride: Number) -> None:
        for total in range(2 * self.height // ROWS):
            _instruction(
                self.k, "tilestored64", total, at=out + total // 2 * ROWS * stride + total % 2 * LINE, stride=stride
            )


class AmxQuantisedForm(QuantisedForm):
    """Integer products are exact, so a few rows can go through VNNI and still get the same bits.

    Registers 0 and 1 hold a run's products, 2 the rows, and 3 and 4 the weights.
    """

    heights = (1, 2, 3, 4, 5, 6, ROWS)

    def __init__(self, isa: Isa, format: Format) -> None:
        super().__init__(isa, format)
        self.tile_rows = ROWS

    def group_rows(self, rows: Value) -> Value:
        return rows.like(self.tile_rows)

    @contextmanager
    def prepared(self, k: Code) -> Iterator[None]:
        steps = self.steps // self.runs
        with _configured(k, [(ROWS, LINE), (ROWS, LINE), (ROWS, steps * 4), (steps, LINE), (steps, LINE)]):
            yield

    def dots(
        self, k: Code, rows: list[Value], start: Value, run: int, between: Callable[[], None]
    ) -> list[list[Value]]:
        if len(rows) < ROWS:
            return super().dots(k, rows, start, run, between)
        weights, products = k.stack(self.steps * _STEP_BYTES) if self.narrow else start, k.stack(ROWS * _STEP_BYTES)
        steps = self.steps_of(run)
        for step in steps:
            between()
            for side in range(2 if self.narrow else 0):
                k.store(self.codes(k, start + side * LINE, step, 16), weights + (step * _STEP_BYTES + side * LINE))
        _instruction(k, "tileloadd64", 2, at=rows[0] + steps[0] * 4, stride=self.row_bytes)
        for side in range(2):
            _instruction(k, "tilezero", side)
            _instruction(
                k, "tileloadd64", 3 + side, at=weights + (steps[0] * _STEP_BYTES + side * LINE), stride=_STEP_BYTES
            )
            _instruction(k, "tdpbsud", side, 2, 3 + side)
            _instruction(k, "tilestored64", side, at=products + side * LINE, stride=_STEP_BYTES)
        return [
            [k.load(I32, products + (n * _STEP_BYTES + side * LINE), 16) + self.undo(k, row, run) for side in range(2)]
            for n, row in enumerate(rows)
        ]
