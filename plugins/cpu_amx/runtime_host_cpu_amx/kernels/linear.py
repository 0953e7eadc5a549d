"""The kernels that use a packed matrix."""

from dataclasses import dataclass
from typing import NamedTuple

from runtime_host.spec import BLOCK, Format

from ..forms import blocks_for, form_for
from ..jit.code import LINE, Code, Word
from ..jit.values import F32, I64, Value
from .rows import operands

LEAD = 4096
"""How many bytes ahead a product prefetches: about the memory's latency times one core's bandwidth."""


@dataclass(frozen=True)
class Encode:
    """A row kernel on (encoded, x) that readies `x` for a Product."""

    format: Format
    width: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        form, (encoded, x) = form_for(k.isa, self.format), operands(k, arguments, row, 2)
        out = k.variable(form.encoded(encoded, row, blocks_for(self.width)))
        for column, lanes in k.blocks(self.width):
            form.encode(k, k.load(F32, x + column * 4, lanes).pad(BLOCK), out)
            out.set(out + form.tile_rows * form.row_bytes)


@dataclass(frozen=True)
class Product:
    """A task is one panel, for all rows."""

    format: Format

    class Arguments(NamedTuple):
        rows: Word
        """The address of their count."""
        encoded: Word
        matrix: Word
        blocks: Word
        out: Word
        stride: Word

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        form, a = form_for(k.isa, self.format), k.record(self.Arguments, arguments)
        rows, size = k.load(I64, a.rows), a.blocks * form.block_bytes
        panel = a.matrix + task * size
        # The first group of rows reads the panel from memory, and the rest from cache. All share in prefetching the
        # next panel, so that memory is busy the whole time.
        groups = (rows + (form.tile_rows - 1)) // form.tile_rows
        ahead, pace = k.variable(panel + size - size // groups + LEAD), (groups + (LINE - 1)) // groups
        with form.prepared(k):
            for first in k.range(0, rows, form.tile_rows):
                x = a.encoded + first * a.blocks * form.row_bytes
                for tile in form.tiles(k, (rows - first).at_most(form.tile_rows)):
                    for index in k.range(0, a.blocks):
                        tile.add(x, index, panel + index * form.block_bytes, ahead, pace)
                    tile.store(a.out + first * a.stride + task * (BLOCK * 4), a.stride)


@dataclass(frozen=True)
class Lookup:
    """A row kernel on (out, matrix, index) that copies one output's weights. Tied embeddings so need no second copy."""

    format: Format
    width: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        form, (out, matrix, indexes) = form_for(k.isa, self.format), operands(k, arguments, row, 3)
        index, blocks = k.load(I64, indexes), blocks_for(self.width)
        for block in k.range(0, blocks):
            weights = form.output(k, matrix + (index // BLOCK * blocks + block) * form.block_bytes, index % BLOCK)
            k.store(weights, out + block * (BLOCK * 4))
