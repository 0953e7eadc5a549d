"""The forms of f32, f16 and bf16."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, FLOAT_TYPES, Format

from ..jit.code import Code
from ..jit.isa import Isa
from ..jit.values import F16, F32, I16, I32, Value
from .base import Form, Sums, padded
from .dots import dot_bf16, round_bf16


class FloatForm(Form):
    """Rows stay float32, unless the processor multiplies bfloat16 pairs itself."""

    def __init__(self, isa: Isa, format: Format) -> None:
        super().__init__(isa)
        self.format, self.native = format, format == "bf16" and isa.bf16_dot
        size = FLOAT_TYPES[format].itemsize
        self.floats = 0, FLOAT_TYPES[format]
        self.cell = I16 if format == "f16" else I32
        self.cell_bytes = 2 if format == "f16" else 4
        self.steps = BLOCK * size // self.cell_bytes
        self.block_bytes, self.row_bytes = BLOCK * BLOCK * size, BLOCK * (2 if self.native else 4)
        self.tile_rows = min(8, (isa.registers - self.vectors - 2) // self.vectors)

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        cells = padded(stored, len(out) * BLOCK, out.shape[1] * BLOCK).view(f"u{self.cell_bytes}")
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
        cells = self._narrow(k, x).view(self.cell)
        for step, address in enumerate(self._cells(block, column)):
            k.store(cells[step], address)

    def set_input(self, k: Code, block: Value, index: Value, x: Value) -> None:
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
