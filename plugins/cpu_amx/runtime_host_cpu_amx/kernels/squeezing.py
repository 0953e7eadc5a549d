"""Keeps bf16 panels in about 12 bits a weight, with nothing lost, since decoding is bound by the bytes that it reads.

Nearly all of an output's weights lie within 16 powers of two of its largest, so four bits can hold an exponent. A
squeezed panel has each output's least exponent; then a *patch* for each weight that is smaller still; then its blocks,
where three vectors carry a fourth in their spare bits. A panel that would need many patches stays as it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

from runtime_host.spec import BLOCK

from ..jit.code import LINE, WORD, Code, Word
from ..jit.values import I16, I64, Value

PLAIN_BYTES = BLOCK * BLOCK * 2
_SQUEEZED_BYTES = PLAIN_BYTES * 3 // 4
_LANES = LINE // 2
_EXPONENT = 0x7F80
_KEPT = ~0x7800
"""The sign, four bits of exponent and the mantissa."""
_CARRIED = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, -0x8000, -1))
"""Which vector carries which bits of the fourth, and how far to the left."""
_MOST_PATCHES = 16
"""For each block of a panel. A patch is a word: the weight's offset in the plain panel, above its 16 bits."""
_NO_MORE = 1 << 62


def _shift(x: Value, left: int) -> Value:
    return x << left if left > 0 else x.unsigned_shift(-left)


@dataclass(frozen=True)
class Squeeze:
    """Fills in a table of each panel's address and the last one's end. The first entry says where to write."""

    class Arguments(NamedTuple):
        plain: Word
        panels: Word
        blocks: Word
        table: Word

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        a = k.record(self.Arguments, arguments)
        size = a.blocks * PLAIN_BYTES
        for number in k.range(0, a.panels):
            plain, out = a.plain + number * size, k.load(I64, a.table + number * WORD)
            bases, most = self._bases(k, plain, size), a.blocks * _MOST_PATCHES
            count = self._patches(k, plain, size, bases, out + 2 * LINE, most)
            end = k.variable(out + size)
            with k.when(count > most):
                for at in k.range(0, size, LINE):
                    k.store(k.load(I16, plain + at, _LANES), out + at)
            with k.when(count <= most):
                k.store(bases[0].shuffle(range(2 * _LANES), bases[1]), out)
                end.set(out + (3 + count * WORD // LINE) * LINE)
                for at in k.range(plain, plain + size, 4 * LINE):
                    *carriers, fourth = (k.load(I16, at + n * LINE, _LANES) - bases[n % 2] & _KEPT for n in range(4))
                    for carrier, bits, left in _CARRIED:
                        carriers[carrier] |= _shift(fourth & bits, left)
                    for vector in carriers:
                        k.store(vector, end)
                        end.set(end + LINE)
            k.store(end, a.table + (number + 1) * WORD)

    def _bases(self, k: Code, plain: Value, size: Value) -> list[Value]:
        """The least exponents, in place, for a step's two vectors."""
        tops = [k.variable(k.number(0, _LANES, I16)) for _ in range(2)]
        for at in k.range(plain, plain + size, 2 * LINE):
            for side, top in enumerate(tops):
                top.set(top.at_least(k.load(I16, at + side * LINE, _LANES) & _EXPONENT))
        return [(top.at_least(top.shuffle(n ^ 1 for n in range(_LANES))) - (15 << 7)).at_least(0) for top in tops]

    def _patches(self, k: Code, plain: Value, size: Value, bases: list[Value], out: Value, most: Value) -> Value:
        count = k.variable(0)
        for at in k.range(0, size, 2 * LINE):
            exponents = k.load(I16, plain + at, 2 * _LANES) & _EXPONENT
            for lane in k.lanes_of(exponents < bases[0].shuffle(range(2 * _LANES), bases[1])):
                weight = k.load(I16, plain + at + lane * 2).to(I64, signed=False)
                k.store((at + lane * 2) << 16 | weight, out + count.at_most(most) * WORD)
                count.set(count + 1)
        k.store(k.number(_NO_MORE), out + count.at_most(most) * WORD)
        return count


class Expander:
    """Gives back a panel's plain blocks, in order."""

    def __init__(self, k: Code, start: Value, end: Value, blocks: Value) -> None:
        self._k, self._start, self._blocks = k, start, end - blocks * _SQUEEZED_BYTES
        self.needed = end - start < blocks * PLAIN_BYTES
        self._patch = k.variable(start + 2 * LINE)

    def expand(self, index: Value, out: Value) -> None:
        k, source = self._k, self._blocks + index * _SQUEEZED_BYTES
        bases = [k.load(I16, self._start + side * LINE, _LANES) for side in range(2)]
        for group in range(PLAIN_BYTES // (4 * LINE)):
            carriers = [k.load(I16, source + (3 * group + n) * LINE, _LANES) for n in range(3)]
            a, b, c, d = (_shift(carriers[carrier], -left) & bits for carrier, bits, left in _CARRIED)
            for n, vector in enumerate((*(carrier & _KEPT for carrier in carriers), a | b | c | d)):
                k.store(vector + bases[n % 2], out + (4 * group + n) * LINE)
        with k.repeat(lambda: k.load(I64, self._patch) >> 16 < (index + 1) * PLAIN_BYTES):
            patch = k.load(I64, self._patch)
            k.store(patch.to(I16), out + (patch >> 16 & PLAIN_BYTES - 1))
            self._patch.set(self._patch + WORD)
