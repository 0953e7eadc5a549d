"""The forms of q8_0 and q4_0."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, FLOAT_TYPES, Format

from ..jit.code import Code
from ..jit.isa import Isa
from ..jit.maths import ROUNDER
from ..jit.values import F16, F32, I8, I32, Value
from .base import Form, Sums, padded
from .dots import dot_bytes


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
        self.floats = self.scales, FLOAT_TYPES["f16"]
        self.tile_rows = {(32, 2): 6, (32, 4): 3, (16, 2): 3}[isa.registers, self.vectors]

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        panels, blocks, _ = out.shape
        source = padded(stored, panels * BLOCK, stored.shape[1]).reshape(panels, BLOCK, blocks, -1)
        words = source[..., 2:].view(np.uint32).transpose(0, 2, 3, 1)
        flip = np.uint32(0x80808080 if self.offset == 128 else 0)
        np.bitwise_xor(words, flip, out=out[..., : self.scales].view(np.uint32).reshape(words.shape, copy=False))
        out[..., self.scales :].view(np.uint16)[:] = source[..., :2].view(np.uint16)[..., 0].transpose(0, 2, 1)

    def encode(self, k: Code, x: Value, address: Value) -> None:
        whole, scale = _quantise(k, x)
        k.store(whole.to(I8), address)
        k.store(scale, address + BLOCK)
        k.store(whole.sum() * -self.offset, address + BLOCK + 4)

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        lanes, rows = k.isa.lanes, [x + row * self.row_bytes for row in range(len(sums))]
        dots = self.dots(k, rows, block + column * 4, between)
        scales = [
            k.load(F16, block + column * 2 + (self.scales + v * lanes * 2), lanes).to(F32) for v in range(self.vectors)
        ]
        for row, whole, totals in zip(rows, dots, sums, strict=True):
            row_scale = k.load(F32, row + BLOCK)
            for dot, scale, total in zip(whole, scales, totals, strict=True):
                total.set(k.fma(dot.to(F32), scale * row_scale, total))

    def dots(self, k: Code, rows: list[Value], start: Value, between: Callable[[], None]) -> list[list[Value]]:
        """A block's integer products, for each row and each register of outputs."""
        dots = [[self.undo(k, row).splat(k.isa.lanes)] * self.vectors for row in rows]
        for step, weights in self.weights(k, start):
            between()
            for row, totals in zip(rows, dots, strict=True):
                value = k.load(I32, row + step * 4).splat(k.isa.lanes)
                totals[:] = (dot_bytes(k, t, w, value, self.nibbles) for t, w in zip(totals, weights, strict=True))
        return dots

    def weights(self, k: Code, start: Value) -> Iterator[tuple[int, list[Value]]]:
        """Each step's number, and its registers of bytes."""
        lanes = k.isa.lanes
        for word in range(self.words):
            cells = [k.load(I32, start + (word * BLOCK + vector * lanes) * 4, lanes) for vector in range(self.vectors)]
            for half, step in enumerate(range(word, self.steps, self.words)):
                yield step, [cell >> 4 * half & 0x0F0F0F0F if self.nibbles else cell for cell in cells]

    def undo(self, k: Code, row: Value) -> Value:
        return k.load(I32, row + (BLOCK + 4)) if self.offset else k.number(0, element=I32)

    def output(self, k: Code, block: Value, column: Value) -> Value:
        stored = k.join([k.load(I32, block + column * 4 + word * BLOCK * 4) for word in range(self.words)]).view(I8)
        if self.nibbles:
            stored = stored.shuffle(range(BLOCK), stored >> 4) & 15
        return (stored - self.offset).to(F32) * k.load(F16, block + self.scales + column * 2).to(F32)

    def set_output(self, k: Code, block: Value, column: Value, x: Value) -> None:
        assert not self.nibbles
        whole, scale = _quantise(k, x)
        words = (whole + self.offset).to(I8).view(I32)
        for word in range(self.words):
            k.store(words[word], block + column * 4 + word * BLOCK * 4)
        k.store(scale.to(F16), block + self.scales + column * 2)


class ScaledInputsForm(Form):
    """q8_0 along the outputs, as a token's values are: a byte for each weight, then each input's float16 scale.

    The scales differ within a sum, so this one multiplies in float32.
    """

    steps = BLOCK
    block_bytes, row_bytes = BLOCK * (BLOCK + 2), BLOCK * 4
    floats = BLOCK * BLOCK, FLOAT_TYPES["f16"]

    def __init__(self, isa: Isa, tile_rows: int) -> None:
        super().__init__(isa)
        self.tile_rows = tile_rows

    def encode(self, k: Code, x: Value, address: Value) -> None:
        k.store(x, address)

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        lanes, scales = k.isa.lanes, k.stack(BLOCK * 4)
        k.store(k.load(F16, block + BLOCK * BLOCK, BLOCK).to(F32), scales)
        for step in range(self.steps):
            between()
            scale, start = k.load(F32, scales + step * 4), block + column + step * BLOCK
            weights = [k.load(I8, start + vector * lanes, lanes).to(F32) * scale for vector in range(self.vectors)]
            for row, totals in enumerate(sums):
                value = k.load(F32, x + (row * self.row_bytes + step * 4))
                for total, w in zip(totals, weights, strict=True):
                    total.set(k.fma(w, value, total))

    def set_input(self, k: Code, block: Value, index: Value, x: Value) -> None:
        whole, scale = _quantise(k, x)
        k.store(whole.to(I8), block + index * BLOCK)
        k.store(scale.to(F16), block + BLOCK * BLOCK + index * 2)


def _quantise(k: Code, x: Value) -> tuple[Value, Value]:
    """A block as integers from -127 to 127, and their scale. A NaN goes into the scale."""
    largest = (x.view(I32) & 0x7FFFFFFF).max().view(F32).at_least(1e-30)
    return k.fma(x, 127.0 / largest, ROUNDER).view(I32) - k.number(ROUNDER).view(I32), largest * (1 / 127)
