"""How each format lays out a matrix, and multiplies by it.

A matrix is cut into *panels* of 32 outputs, and a panel into *blocks* of 32 inputs. Within a block, the 32 outputs
lie side by side, each with the few inputs that one lane multiplies at once. So a product reads memory straight
through, and never adds across lanes: each output is summed in the order of its inputs, however many rows there are.

The other operand is *encoded* rows, in groups of `tile_rows`: the group's first block of each row, then the second,
and so on. A tile reads those straight through as well.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, FLOAT_TYPES, Format

from ..jit.code import Code
from ..jit.isa import Isa
from ..jit.values import F16, F32, I8, I16, I32, Value, Variable
from .dots import dot_bf16, dot_bytes, round_bf16
from .maths import ROUNDER

Sums = list[list[Variable]]
"""A tile's running totals: for each row, `Form.vectors` registers of outputs."""


def blocks_for(count: int) -> int:
    return -(-count // BLOCK)


class Form:
    steps: int
    """How many parts `multiply` takes a block in."""
    block_bytes: int
    row_bytes: int
    """Of one encoded block of one row."""
    tile_rows: int

    def __init__(self, isa: Isa) -> None:
        self.vectors = 4 if isa.lanes == 4 and isa.registers == 32 else 2
        self.columns = self.vectors * isa.lanes
        """How many of a panel's outputs one tile covers."""

    def encoded(self, base: Value, row: Value, blocks: int) -> Value:
        """Where a row's first block lies. Its next is `tile_rows * row_bytes` further."""
        return base + (row // self.tile_rows * (self.tile_rows * blocks) + row % self.tile_rows) * self.row_bytes

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        """Lay out a matrix as `Weight.read` gives it in `out`: zeros, of shape (panels, blocks, block_bytes)."""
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


class FloatForm(Form):
    """Rows stay float32, unless the processor multiplies bfloat16 pairs itself."""

    def __init__(self, isa: Isa, format: Format) -> None:
        super().__init__(isa)
        self.format, self.native = format, format == "bf16" and isa.bf16_dot
        size = FLOAT_TYPES[format].itemsize
        self.cell = I16 if format == "f16" else I32
        self.cell_bytes = 2 if format == "f16" else 4
        self.steps = BLOCK * size // self.cell_bytes
        self.block_bytes, self.row_bytes = BLOCK * BLOCK * size, BLOCK * (2 if self.native else 4)
        self.tile_rows = min(8, (isa.registers - self.vectors - 2) // self.vectors)

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        cells = _padded(stored, len(out) * BLOCK, out.shape[1] * BLOCK).view(f"u{self.cell_bytes}")
        target = out.reshape(len(out), -1).view(cells.dtype).reshape(len(out), -1, BLOCK)
        target[:] = cells.reshape(len(out), BLOCK, -1).transpose(0, 2, 1)

    def encode(self, k: Code, x: Value, address: Value) -> None:
        k.store(round_bf16(k, x) if self.native else x, address)

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        lanes, start = k.isa.lanes, block + column * self.cell_bytes
        for step in range(self.steps):
            between()
            offsets = ((step * BLOCK + vector * lanes) * self.cell_bytes for vector in range(self.vectors))
            cells = [k.load(self.cell, start + offset, lanes) for offset in offsets]
            parts = 2 if self.format == "bf16" and not self.native else 1
            for part in range(parts):
                weights = cells if self.native else [self._widen(cell, part) for cell in cells]
                for row, totals in enumerate(sums):
                    value = k.load(F32, x + (row * self.row_bytes + (step * parts + part) * 4)).splat(lanes)
                    for total, w in zip(totals, weights, strict=True):
                        total.set(dot_bf16(k, total, w, value) if self.native else k.fma(w, value, total))

    def output(self, k: Code, block: Value, column: Value) -> Value:
        cells = k.join([k.load(self.cell, address) for address in self._cells(block, column)])
        return self._widen(cells.view(I16).to(I32) if self.format == "bf16" else cells, 0)

    def set_output(self, k: Code, block: Value, column: Value, x: Value) -> None:
        """Write one output's weights in a block."""
        cells = self._narrow(k, x).view(self.cell)
        for step, address in enumerate(self._cells(block, column)):
            k.store(cells[step], address)

    def set_input(self, k: Code, block: Value, index: Value, x: Value) -> None:
        """Write one input's weights in a block, for all its outputs."""
        if self.format == "bf16":
            k.store_alternate(self._narrow(k, x), block + (index >> 1) * (BLOCK * 4) + (index & 1) * 2)
        else:
            k.store(self._narrow(k, x), block + index * (BLOCK * self.cell_bytes))

    def _cells(self, block: Value, column: Value) -> list[Value]:
        start = block + column * self.cell_bytes
        return [start + step * BLOCK * self.cell_bytes for step in range(self.steps)]

    def _widen(self, cells: Value, part: int) -> Value:
        if self.format == "bf16":
            return (cells & -0x10000 if part else cells << 16).view(F32)
        return cells.view(F16).to(F32) if self.format == "f16" else cells.view(F32)

    def _narrow(self, k: Code, x: Value) -> Value:
        return round_bf16(k, x) if self.format == "bf16" else x.to(F16) if self.format == "f16" else x


class QuantisedForm(Form):
    """A block holds four inputs to a lane (or eight nibbles), then its outputs' float16 scales.

    An encoded block is 32 bytes, their float32 scale, and the sum that undoes the offset of unsigned weights.
    """

    steps = BLOCK // 4
    row_bytes = BLOCK + 8

    def __init__(self, isa: Isa, format: Format) -> None:
        super().__init__(isa)
        self.nibbles = format == "q4_0"
        self.offset = 8 if self.nibbles else 128 if isa.byte_dot == "vnni" else 0
        self.words = self.steps // 2 if self.nibbles else self.steps
        self.scales = self.words * BLOCK * 4
        self.block_bytes = self.scales + BLOCK * 2
        self.tile_rows = {(32, 2): 6, (32, 4): 3, (16, 2): 3}[isa.registers, self.vectors]

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        panels, blocks, _ = out.shape
        source = _padded(stored, panels * BLOCK, stored.shape[1]).reshape(panels, BLOCK, blocks, -1)
        words = source[..., 2:].view(np.uint32).transpose(0, 2, 3, 1)
        flip = np.uint32(0x80808080 if self.offset == 128 else 0)
        np.bitwise_xor(words, flip, out=out[..., : self.scales].view(np.uint32).reshape(words.shape, copy=False))
        out[..., self.scales :].view(np.uint16)[:] = source[..., :2].view(np.uint16)[..., 0].transpose(0, 2, 1)

    def encode(self, k: Code, x: Value, address: Value) -> None:
        largest = (x.view(I32) & 0x7FFFFFFF).max().view(F32).at_least(1e-30)
        whole = k.fma(x, 127.0 / largest, ROUNDER).view(I32) - k.number(ROUNDER).view(I32)
        k.store(whole.to(I8), address)
        k.store(largest * (1 / 127), address + BLOCK)
        k.store(whole.sum() * -self.offset, address + BLOCK + 4)

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        lanes, start, vectors = k.isa.lanes, block + column * 4, range(self.vectors)
        rows = [x + row * self.row_bytes for row in range(len(sums))]
        undo = [k.load(I32, row + (BLOCK + 4)) if self.offset else k.number(0, element=I32) for row in rows]
        dots = [[first.splat(lanes)] * self.vectors for first in undo]
        for word in range(self.words):
            cells = [k.load(I32, start + (word * BLOCK + vector * lanes) * 4, lanes) for vector in vectors]
            for half, step in enumerate(range(word, self.steps, self.words)):
                between()
                weights = [cell >> 4 * half & 0x0F0F0F0F if self.nibbles else cell for cell in cells]
                for row, totals in zip(rows, dots, strict=True):
                    value = k.load(I32, row + step * 4).splat(lanes)
                    totals[:] = (dot_bytes(k, t, w, value, self.nibbles) for t, w in zip(totals, weights, strict=True))
        scales = [k.load(F16, block + column * 2 + (self.scales + v * lanes * 2), lanes).to(F32) for v in vectors]
        for row, whole, totals in zip(rows, dots, sums, strict=True):
            row_scale = k.load(F32, row + BLOCK)
            for dot, scale, total in zip(whole, scales, totals, strict=True):
                total.set(k.fma(dot.to(F32), scale * row_scale, total))

    def output(self, k: Code, block: Value, column: Value) -> Value:
        stored = k.join([k.load(I32, block + column * 4 + word * BLOCK * 4) for word in range(self.words)]).view(I8)
        if self.nibbles:
            stored = stored.shuffle(range(BLOCK), stored >> 4) & 15
        return (stored - self.offset).to(F32) * k.load(F16, block + self.scales + column * 2).to(F32)


def form_for(isa: Isa, format: Format) -> Form:
    return FloatForm(isa, format) if format in FLOAT_TYPES else QuantisedForm(isa, format)


def _padded(matrix: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    if matrix.shape == (rows, columns):
        return np.ascontiguousarray(matrix)
    return np.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))
