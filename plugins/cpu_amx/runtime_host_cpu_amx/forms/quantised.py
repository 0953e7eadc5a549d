"""The forms of the quantised formats."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, BLOCKS, FLOAT_TYPES, Format

from ..jit.code import Code
from ..jit.isa import Isa
from ..jit.maths import ROUNDER
from ..jit.values import F16, F32, I8, I32, Value
from .base import Form, Sums, padded
from .dots import dot_bytes
from .schemes import SCHEMES, Bytes

_WORD_BYTES = BLOCK * 4
"""Of four bytes for each of a panel's outputs."""
_PACKED_AT_ONCE = 1 << 18
"""Weights. NumPy's passes over so many stay in the cache."""


class _Member(Value):
    """The address of a block in a group."""

    def __init__(self, group: Value, offset: Value) -> None:
        super().__init__(group.builder, (group + offset).raw)
        self.group = group


class QuantisedForm(Form):
    """A block holds its planes of codes, with four inputs to a lane, and then its outputs' float16 scales and shifts.

    In a grouped format, those come once before the group's blocks, and each block ends in its factors.

    An encoded block is 32 bytes, their float32 scale, and for each run what its sum adds to a product: an integer
    that undoes the offset of unsigned codes, or the float that a shift multiplies.
    """

    steps = BLOCK // 4

    def __init__(self, isa: Isa, format: Format) -> None:
        super().__init__(isa)
        self._source, self.scheme = BLOCKS[format], SCHEMES[format]
        self.words, self.runs, self._halves = sum(self.scheme.planes), self.scheme.runs, len(self._source.scales)
        self.narrow, self._shifted = self.words < 8, self._halves == 2
        self.offset = self.scheme.zero if self.narrow else 128 if isa.byte_dot == "vnni" else 0
        self.scales, self._group = self.words * _WORD_BYTES, self._source.values // BLOCK
        self._member_bytes = self.scales + (self._halves * self.runs * BLOCK if self._group > 1 else 0)
        self.block_bytes = self._member_bytes + self._halves * BLOCK * 2 // self._group
        self.row_bytes = BLOCK + 4 + 4 * self.runs
        self.floats = self.scales, FLOAT_TYPES["f16"]
        self.tile_rows = {(32, 2): 6, (32, 4): 3, (16, 2): 3}[isa.registers, self.vectors]

    def block(self, panel: Value, index: Value) -> Value:
        if self._group == 1:
            return super().block(panel, index)
        member = index & self._group - 1
        return _Member(
            panel + (index - member) * self.block_bytes, member * self._member_bytes + self._halves * BLOCK * 2
        )

    def pack(self, stored: NDArray[Any], out: NDArray[np.uint8]) -> None:
        count = -(-_PACKED_AT_ONCE // (out.shape[1] * BLOCK * BLOCK))
        for first in range(0, len(out), count):
            panels = out[first : first + count]
            rows = padded(stored[first * BLOCK : (first + count) * BLOCK], len(panels) * BLOCK, stored.shape[1])
            blocks = rows.reshape(len(panels), BLOCK, -1, self._source.bytes).swapaxes(1, 2)
            self._pack_groups(
                blocks.reshape(-1, self._source.bytes), panels.reshape(-1, self._group * self.block_bytes)
            )

    def _pack_groups(self, blocks: Bytes, groups: Bytes) -> None:
        """Each 32 of the format's own blocks are one group's outputs."""

        def abreast(fields: NDArray[Any]) -> NDArray[Any]:
            return np.moveaxis(fields.reshape(len(groups), BLOCK, self._group, -1), 1, -1)

        size, grouped = self._halves * BLOCK * 2, self._group > 1
        halves, members = (groups[:, :size], groups[:, size:]) if grouped else (groups[:, -size:], groups[:, :-size])
        for target, at in zip(np.split(halves.view(np.uint16), self._halves, 1), self._source.scales, strict=True):
            target[:] = blocks.view(np.uint16)[:, at // 2].reshape(-1, BLOCK)
        members = members.reshape(len(groups), self._group, -1, copy=False)
        steps = np.ascontiguousarray(abreast(self.scheme.codes(blocks).view(np.uint32)))
        words = np.full((self.words, *members.shape[:2], BLOCK), 0x80808080 * (self.offset == 128), np.uint32)
        for step in range(self.steps):
            for word, left, mask in self._places(step):
                bits = steps[:, :, step] & mask
                words[word] ^= bits >> left if left > 0 else bits << -left
        members[..., : self.scales].view(np.uint32).reshape(*members.shape[:2], -1, BLOCK, copy=False)[:] = np.moveaxis(
            words, 0, 2
        )
        if self.scheme.factors:
            factors = np.stack([abreast(each) for each in self.scheme.factors(blocks)], 2)
            members[..., self.scales :] = factors.reshape(*members.shape[:2], -1)

    def _places(self, step: int) -> Iterator[tuple[int, int, int]]:
        """For each plane: the word that holds a step's bits, how far left to move them, and the mask to apply then."""
        below = 0
        for bits in self.scheme.planes:
            word, place = divmod(step * bits, 8)
            yield below + word, below - place, 0x01010101 * (2**bits - 1) << below
            below += bits

    def encode(self, k: Code, x: Value, address: Value) -> None:
        whole, scale = quantise_bytes(k, x)
        k.store(whole.to(I8), address)
        k.store(scale, address + BLOCK)
        for run, inputs in enumerate(np.arange(BLOCK).reshape(self.runs, -1).tolist()):
            total = whole.shuffle(inputs).sum()
            k.store(total.to(F32) * scale if self._shifted else total * -self.offset, address + (BLOCK + 4 + 4 * run))

    def multiply(self, k: Code, sums: Sums, x: Value, block: Value, column: Value, between: Callable[[], None]) -> None:
        lanes, rows = k.isa.lanes, [x + row * self.row_bytes for row in range(len(sums))]
        for run in range(self.runs):
            dots = self.dots(k, rows, block + column * 4, run, between)
            for vector in range(self.vectors):
                scale, *shifts = self._scales(k, block, column + vector * lanes, run, lanes)
                for row, whole, totals in zip(rows, dots, sums, strict=True):
                    total = totals[vector]
                    total.set(k.fma(whole[vector].to(F32), scale * k.load(F32, row + BLOCK), total))
                    for shift in shifts:
                        total.set(k.fma(shift, k.load(F32, row + (BLOCK + 4 + 4 * run)), total))

    def _scales(self, k: Code, block: Value, column: Value, run: int, lanes: int | None = None) -> Iterator[Value]:
        """Some outputs' scales, then their shifts if they have any. Float32 holds these exactly."""
        for half in range(self._halves):
            if isinstance(block, _Member):
                factors = k.load(I8, block + column + (self.scales + (half * self.runs + run) * BLOCK), lanes)
                yield k.load(F16, block.group + (column + half * BLOCK) * 2, lanes).to(F32) * factors.to(F32)
            else:
                yield k.load(F16, block + column * 2 + (self.scales + half * BLOCK * 2), lanes).to(F32)

    def dots(
        self, k: Code, rows: list[Value], start: Value, run: int, between: Callable[[], None]
    ) -> list[list[Value]]:
        """A run's integer products, for each row and each register of outputs."""
        lanes = k.isa.lanes
        dots = [[self.undo(k, row, run).splat(lanes)] * self.vectors for row in rows]
        for step in self.steps_of(run):
            between()
            weights = [self.codes(k, start + vector * lanes * 4, step, lanes) for vector in range(self.vectors)]
            for row, totals in zip(rows, dots, strict=True):
                value = k.load(I32, row + step * 4).splat(lanes)
                totals[:] = (dot_bytes(k, t, w, value, self.narrow) for t, w in zip(totals, weights, strict=True))
        return dots

    def steps_of(self, run: int) -> range:
        return range(run * self.steps // self.runs, (run + 1) * self.steps // self.runs)

    def codes(self, k: Code, start: Value, step: int, lanes: int | None = None) -> Value:
        """Four inputs' codes in each lane."""
        planes = []
        for word, left, mask in self._places(step):
            cells = k.load(I32, start + word * _WORD_BYTES, lanes)
            planes.append((cells << left if left > 0 else cells.unsigned_shift(-left)) & mask)
        return reduce(or_, planes)

    def undo(self, k: Code, row: Value, run: int) -> Value:
        return k.load(I32, row + (BLOCK + 4 + 4 * run)) if self.offset else k.number(0, element=I32)

    def output(self, k: Code, block: Value, column: Value) -> Value:
        codes = k.join([self.codes(k, block + column * 4, step) for step in range(self.steps)]).view(I8)
        scale, *shifts = (
            k.join(each).shuffle(n * self.runs // BLOCK for n in range(BLOCK))
            for each in zip(*(self._scales(k, block, column, run) for run in range(self.runs)), strict=True)
        )
        return sum(shifts, (codes - self.offset).to(F32) * scale)

    def set_output(self, k: Code, block: Value, column: Value, x: Value) -> None:
        assert self.scheme is SCHEMES["q8_0"]
        whole, scale = quantise_bytes(k, x)
        words = (whole + self.offset).to(I8).view(I32)
        for word in range(self.words):
            k.store(words[word], block + column * 4 + word * _WORD_BYTES)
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
        whole, scale = quantise_bytes(k, x)
        k.store(whole.to(I8), block + index * BLOCK)
        k.store(scale.to(F16), block + BLOCK * BLOCK + index * 2)


def quantise_bytes(k: Code, x: Value) -> tuple[Value, Value]:
    """A block as integers from -127 to 127, and their scale. A NaN goes into the scale."""
    largest = (x.view(I32) & 0x7FFFFFFF).max().view(F32).at_least(1e-30)
    return k.fma(x, 127.0 / largest, ROUNDER).view(I32) - k.number(ROUNDER).view(I32), largest * (1 / 127)
