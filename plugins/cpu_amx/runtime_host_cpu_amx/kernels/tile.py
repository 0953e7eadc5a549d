"""The register tile behind every product: weights by rows, queries by keys, and attention weights by values."""

from collections.abc import Iterator

from runtime_host.spec import BLOCK

from ..jit.code import LINE, Code
from ..jit.values import Number, Value, Variable
from .forms import Form


class Tile:
    """Some rows by `form.columns` outputs, held in registers."""

    def __init__(self, k: Code, form: Form, rows: int, column: Value) -> None:
        self._k, self._form, self._column = k, form, column
        self._sums = [[k.variable(0.0, k.isa.lanes) for _ in range(form.vectors)] for _ in range(rows)]

    def add(self, x: Value, index: Number, block: Value, ahead: Variable, pace: Number = LINE) -> None:
        """Multiply the rows' block number `index` by a block of a panel.

        Meanwhile it prefetches at `ahead`, and moves that on by `pace` for each cache line that it reads.
        """
        k, form = self._k, self._form
        lines, steps = -(-form.block_bytes * form.columns // (BLOCK * LINE)), iter(range(form.steps))

        def prefetch() -> None:
            step = next(steps)
            for _ in range(lines * step // form.steps, lines * (step + 1) // form.steps):
                k.prefetch(ahead)
                ahead.set(ahead + pace)

        form.multiply(k, self._sums, x + index * (form.tile_rows * form.row_bytes), block, self._column, prefetch)

    def store(self, out: Value, stride: Number) -> None:
        """Write the totals, given where the first row's outputs for this panel begin."""
        for row, totals in enumerate(self._sums):
            for vector, total in enumerate(totals):
                self._k.store(total, out + row * stride + (self._column + vector * self._k.isa.lanes) * 4)


def tiles(k: Code, form: Form, rows: int) -> Iterator[Tile]:
    """The tiles that cover a panel's outputs."""
    for column in [k.number(0)] if form.columns == BLOCK else k.range(0, BLOCK, form.columns):
        yield Tile(k, form, rows, column)
