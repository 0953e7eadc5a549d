"""The forms of coded keys and values.

A tile looks its codes up as it multiplies, so a page is never expanded in memory. The scales stay outside the sums:
a key's multiplies its run's product, and a value's multiplies its token's attention weight.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from runtime_host.spec import BLOCK, FLOAT_TYPES, Codec

from ..jit.code import Code
from ..jit.isa import Isa
from ..jit.tables import constants, look_up
from ..jit.values import F16, F32, I8, I16, I32, Value
from .base import Sums
from .dots import dot_bf16, dot_bytes
from .floats import FloatForm
from .quantised import quantise_bytes

_WORD_BYTES = BLOCK * 4
"""Of one 32-bit word of each of a block's outputs."""


class _CodedForm(FloatForm):
    def __init__(self, isa: Isa, codec: Codec) -> None:
        super().__init__(isa, "bf16" if isa.bf16_dot else "f32")
        self.codec, self.steps, self.tile_rows = codec, 1, min(6, self.tile_rows)
        self.table = np.array(codec.table, FLOAT_TYPES[self.format]).view(np.int16 if self.native else np.float32)
        self.inputs = 2 if self.native else 1
        """How many a lane multiplies at once."""

    def _step(self, k: Code, sums: Sums, x: Value, indexes: list[Value]) -> None:
        """Multiply by the entries whose numbers are the low bits of each lane, or of each half of a lane."""
        weights = [look_up(k, self.table, index.view(I16) if self.native else index) for index in indexes]
        for row, totals in enumerate(sums):
            value = k.load(F32, x + row * self.row_bytes).splat(k.isa.lanes)
            for total, w in zip(totals, weights, strict=True):
                total.set(dot_bf16(k, total, w, value) if self.native else k.fma(w, value, total))


class CodedKeysForm(_CodedForm):
    """A block is one run of each of 32 tokens: the first word of every stream, then the second, and then the scales.

    A trellis's stream runs six bits into a last word, whose upper half holds the scale.
    """

    def __init__(self, isa: Isa, codec: Codec) -> None:
        super().__init__(isa, codec)
        self.words = codec.width * codec.bits // 32
        self.scale_bytes = 4 if codec.trellis else 2
        self.block_bytes = self.words * _WORD_BYTES + BLOCK * self.scale_bytes
        self.row_bytes = codec.width * 4 // self.inputs

    def encode(self, k: Code, x: Value, address: Value) -> None:
        """Write a whole rotated run."""
        for first in range(0, self.codec.width, BLOCK):
            super().encode(k, x.shuffle(range(first, first + BLOCK)), address + first * 4 // self.inputs)

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        between()
        dots = self._dots(k, sums, x, block + column * 4)
        scales = [self._scales(k, block, column + vector * k.isa.lanes) for vector in range(self.vectors)]
        for totals, row in zip(sums, dots, strict=True):
            for total, dot, scale in zip(totals, row, scales, strict=True):
                total.set(k.fma(dot, scale, total))

    def set_codes(self, k: Code, block: Value, token: Value, codes: Value, scale: Value) -> None:
        """Write one token's run, given the bits of its scale."""
        codec = self.codec
        for word in range(self.words + codec.trellis):
            places = {n: at for n in range(codec.width) if -codec.index_bits < (at := n * codec.bits - word * 32) < 32}
            k.store(_packed(k, codes, places), block + word * _WORD_BYTES + token * 4)
        k.store(scale, block + self.words * _WORD_BYTES + (token + 1) * self.scale_bytes - 2)

    def _dots(self, k: Code, sums: Sums, x: Value, start: Value) -> Sequence[Sequence[Value]]:
        bits, dots = self.codec.bits, [[k.variable(0.0, k.isa.lanes) for _ in totals] for totals in sums]
        for step in k.range(0, self.codec.width // self.inputs):
            bit = step * (bits * self.inputs)
            pairs = zip(self._words(k, start, (bit >> 5) + 1), self._words(k, start, bit >> 5), strict=True)
            cells = [k.overloaded("fshr", *pair, bit.to(I32).splat(k.isa.lanes)) for pair in pairs]
            self._step(k, dots, x + step * 4, [c & 0xFFFF | c >> bits << 16 if self.native else c for c in cells])
        return dots

    def _words(self, k: Code, start: Value, word: Value) -> list[Value]:
        lanes = k.isa.lanes
        return [k.load(I32, start + word * _WORD_BYTES + vector * lanes * 4, lanes) for vector in range(self.vectors)]

    def _scales(self, k: Code, block: Value, column: Value) -> Value:
        at, lanes = block + self.words * _WORD_BYTES + column * self.scale_bytes, k.isa.lanes
        raw = (k.load(I32, at, lanes) >> 16).to(I16) if self.codec.trellis else k.load(I16, at, lanes)
        return raw.view(F16).to(F32) if self.codec.scale_format == "f16" else (raw.to(I32) << 16).view(F32)


class ByteKeysForm(CodedKeysForm):
    """Codes that never cross a byte's edge are looked up a byte at a time, and multiplied as integers, as q8_0 is.

    An encoded run is its bytes in the order of use, their scale, and the sum that undoes the table's offset.
    """

    def __init__(self, isa: Isa, codec: Codec) -> None:
        super().__init__(isa, codec)
        self.row_bytes, self.offset = codec.width + 8, 128 if isa.byte_dot == "vnni" else 0
        table, units = np.array(codec.table), max(codec.table) / np.arange(127, 100, -1 / 16)[:, None]
        self.unit = float(units[abs((table / units).round() * units - table).max(axis=1).argmin(), 0])
        """Of the integers that stand for the table. The best one is as near as bfloat16 comes."""
        self.table = ((table / self.unit).round().astype(int) + self.offset).astype(np.int8)

    def encode(self, k: Code, x: Value, address: Value) -> None:
        whole, scale = quantise_bytes(k, x)
        order = np.arange(self.codec.width).reshape(self.words, 4, -1).mT.ravel()
        k.store(whole.to(I8).shuffle(order.tolist()), address)
        k.store(scale * self.unit, address + self.codec.width)
        k.store(whole.sum() * -self.offset, address + (self.codec.width + 4))

    def _dots(self, k: Code, sums: Sums, x: Value, start: Value) -> Sequence[Sequence[Value]]:
        lanes, bits, width = k.isa.lanes, self.codec.bits, self.codec.width
        rows = [x + row * self.row_bytes for row in range(len(sums))]
        dots = [[k.variable(k.load(I32, row + (width + 4)), lanes) for _ in range(self.vectors)] for row in rows]
        for first in k.range(0, self.words, bits):
            for word, step in product((first + n for n in range(bits)), range(8 // bits)):
                indexes = (cell >> step * bits & 0x01010101 * (2**bits - 1) for cell in self._words(k, start, word))
                weights = [look_up(k, self.table, index.view(I8)) for index in indexes]
                for row, totals in zip(rows, dots, strict=True):
                    value = k.load(I32, row + (word * (8 // bits) + step) * 4).splat(lanes)
                    for total, w in zip(totals, weights, strict=True):
                        total.set(dot_bytes(k, total, w, value, narrow=False))
        return [[dot.to(F32) * k.load(F32, row + width) for dot in each] for row, each in zip(rows, dots, strict=True)]


class CodedValuesForm(_CodedForm):
    """A block is 32 elements of each of 32 tokens: the codes of each pair of tokens, and then the float16 scales.

    Threads write tokens at once, so no two share a byte. A pair has 32-bit cells, of which each token has one half.
    Codes are cut into *planes* of 4, 2 or 1 bits. A plane's cells hold its first outputs in their lowest bits, the next
    ones above those, and so on, so that a register of outputs is one broadcast and one shift away.
    """

    def __init__(self, isa: Isa, codec: Codec) -> None:
        super().__init__(isa, codec)
        widths = [width for width in (4, 2, 1) if codec.bits & width]
        self.planes = [(sum(widths[:number]), width) for number, width in enumerate(widths)]
        """The lowest bit of each, and how many it has. A bit takes two cells."""
        self.pair_bytes = codec.bits * 8
        self.scales = BLOCK // 2 * self.pair_bytes
        self.block_bytes, self.floats = self.scales + BLOCK * 2, (self.scales, FLOAT_TYPES["f16"])
        self.row_bytes = BLOCK * 4

    def encode(self, k: Code, x: Value, address: Value) -> None:
        k.store(x, address)

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        lanes, scaled = k.isa.lanes, k.stack(len(sums) * self.row_bytes)
        scales, unrolled = k.load(F16, block + self.scales, BLOCK).to(F32), 4 if self.native else 1
        between()
        for at in range(0, len(sums) * self.row_bytes, self.row_bytes):
            super().encode(k, k.load(F32, x + at, BLOCK) * scales, scaled + at)
        for first in k.range(0, BLOCK // 2, unrolled):
            for pair in (first + n for n in range(unrolled)):
                cells = block + pair * self.pair_bytes
                indexes = [self._indexes(k, cells, column, vector * lanes) for vector in range(self.vectors)]
                for half in range(2 // self.inputs):
                    weights = scaled + (pair * (2 // self.inputs) + half) * 4
                    self._step(k, sums, weights, [index >> 16 * half for index in indexes])

    def set_codes(self, k: Code, block: Value, token: Value, codes: Value, scale: Value) -> None:
        """Write a block of one token's codes, given the bits of its scale."""
        cells = block + (token >> 1) * self.pair_bytes + (token & 1) * 2
        for low, width in self.planes:
            plane = codes >> low & (1 << width) - 1
            for cell in range(2 * width):
                places = {n: n // (2 * width) * width for n in range(cell, BLOCK, 2 * width)}
                k.store(_packed(k, plane, places).to(I16), cells + (2 * low + cell) * 4)
        k.store(scale, block + self.scales + token * 2)

    def _indexes(self, k: Code, cells: Value, column: Value, first: int) -> Value:
        """For both of a pair's tokens, and a register of outputs from `column + first`. Eight divides `column`."""
        outputs, parts = range(first, first + k.isa.lanes), []
        for low, width in self.planes:
            spread = k.load(I32, cells + low * 8, 2 * width).shuffle(n % (2 * width) for n in outputs)
            part = spread >> constants(k, [n // (2 * width) * width for n in outputs]) + (column >> 1).to(I32)
            parts.append((part & 0x10001 * ((1 << width) - 1)) << low if len(self.planes) > 1 else part)
        return sum(parts[1:], parts[0])


def _packed(k: Code, codes: Value, places: Mapping[int, int]) -> Value:
    """A word that has some lanes at the given bits. A place below zero loses that many of the lane's low bits."""
    lanes, shifts = (np.resize(list(part), 1 << (len(places) - 1).bit_length()) for part in (places, places.values()))
    moved = codes.shuffle(lanes.tolist()) << constants(k, shifts.clip(0)) >> constants(k, (-shifts).clip(0))
    return moved.fold(lambda a, b: a | b)
