"""The kernels that use a packed matrix, which they know by a table of its panels' addresses and the last one's end."""

from dataclasses import dataclass
from typing import NamedTuple

from runtime_host.spec import BLOCK, Format

from ..forms import blocks_for, form_for
from ..jit.code import LINE, WORD, Code, Word
from ..jit.isa import Isa
from ..jit.values import F32, I1, I64, Value
from .adapt import Forerunner
from .rows import apply, operands
from .squeezing import Expander

LEAD = 6144
"""How many bytes ahead a product prefetches: about the memory's latency times one core's bandwidth."""


def squeezed(isa: Isa, format: Format) -> bool:
    """Without bfloat16 instructions, a core has no time to spare for expanding."""
    return format == "bf16" and isa.bf16_dot


class _Panel:
    """Blocks are read in order. A squeezed panel is expanded into scratch memory on the first pass."""

    def __init__(self, k: Code, format: Format, table: Value, number: Value, blocks: Value, scratch: Value) -> None:
        self._k, self._scratch, self._form = k, scratch, form_for(k.isa, format)
        self.start, self.end = (k.load(I64, table + (number + n) * WORD) for n in range(2))
        self._expander = Expander(k, self.start, self.end, blocks) if squeezed(k.isa, format) else None

    def block(self, index: Value, first_pass: Value, only_pass: Value) -> Value:
        if not self._expander:
            return self._form.block(self.start, index)
        offset = index * self._form.block_bytes
        expanded = only_pass.where(self._scratch, self._scratch + offset)
        with self._k.when(self._expander.needed & first_pass):
            self._expander.expand(index, expanded)
        return self._expander.needed.where(expanded, self.start + offset)


@dataclass(frozen=True)
class Encode:
    """A row kernel on (encoded, x, the address of the number of rows) that readies `x` for a Product."""

    format: Format
    width: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        form, (encoded, x, rows) = form_for(k.isa, self.format), operands(k, arguments, row, 3)
        out = k.variable(form.encoded(encoded, row, form.group_rows(k.load(I64, rows)), blocks_for(self.width)))
        for column, lanes in k.blocks(self.width):
            form.encode(k, k.load(F32, x + column * 4, lanes).pad(BLOCK), out)
            out.set(out + form.tile_rows * form.row_bytes)


@dataclass(frozen=True)
class Product:
    """A task is one panel, for all rows. It needs a panel's worth of scratch memory."""

    format: Format
    adapted: bool = False
    """Whether the arguments are followed by a Forerunner's."""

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
        rows, panel = k.load(I64, a.rows), _Panel(k, self.format, a.matrix, task, a.blocks, scratch)
        # The first group of rows reads the panel from memory, and the rest from cache. All share in prefetching the
        # next panel, so that memory is busy the whole time.
        groups, size = (rows + (form.tile_rows - 1)) // form.tile_rows, panel.end - panel.start
        ahead = k.variable(panel.end - size // groups + LEAD)
        pace = (size * LINE - 1) // (a.blocks * groups * form.block_bytes) + 1
        height = form.group_rows(rows)
        steps = a.blocks * groups * (BLOCK // form.columns)
        forerunner = Forerunner(k, arguments + len(a) * WORD, task, rows, steps) if self.adapted else None
        with form.prepared(k):
            for group in k.range(0, groups):
                first, x = group * height, a.encoded + group * a.blocks * (form.tile_rows * form.row_bytes)
                for tile in form.tiles(k, (rows - first).at_most(height)):
                    passes = (first + tile.column).equals(0), (groups * (BLOCK // form.columns)).equals(1)
                    for index in k.range(0, a.blocks):
                        tile.add(x, index, panel.block(index, *passes), ahead, pace)
                        if forerunner:
                            forerunner.step()
                    tile.store(a.out + first * a.stride + task * (BLOCK * 4), a.stride)


@dataclass(frozen=True)
class Activate:
    """A task is one panel of a product, which with its bias and nonlinearity is one block of the next one's input.

    So a perceptron's wide rows are only ever written encoded. The arguments are followed by the Product's, whose `out`
    is where in scratch memory its result goes.
    """

    function: str
    format: Format
    """Of the next product."""

    class Arguments(NamedTuple):
        product: Word
        """The kernel."""
        bias: Word
        panels: Word
        encoded: Word

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        form, a = form_for(k.isa, self.format), k.record(self.Arguments, arguments)
        product = k.record(Product.Arguments, arguments + len(a) * WORD)
        product = product._replace(matrix=product.matrix + task * WORD, out=scratch + product.out)
        k.call(a.product, k.write(product), 0, scratch)
        rows, bias = k.load(I64, product.rows), k.load(F32, a.bias + task * (BLOCK * 4), BLOCK)
        height = form.group_rows(rows)
        for group in k.range(0, (rows + height - 1) // height):
            first = group * height
            start = a.encoded + (group * a.panels + task) * (form.tile_rows * form.row_bytes)
            for row in k.range(0, (rows - first).at_most(height)):
                x = k.load(F32, product.out + (first + row) * product.stride, BLOCK) + bias
                form.encode(k, apply(k, self.function, x), start + row * form.row_bytes)


@dataclass(frozen=True)
class Lookup:
    """A row kernel on (out, matrix, index) that copies one output's weights. Tied embeddings so need no second copy."""

    format: Format
    width: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        form, (out, matrix, indexes) = form_for(k.isa, self.format), operands(k, arguments, row, 3)
        index, blocks, yes = k.load(I64, indexes), k.number(blocks_for(self.width)), k.number(1, element=I1)
        panel = _Panel(k, self.format, matrix, index // BLOCK, blocks, scratch)
        for block in k.range(0, blocks):
            k.store(form.output(k, panel.block(block, yes, yes), index % BLOCK), out + block * (BLOCK * 4))
