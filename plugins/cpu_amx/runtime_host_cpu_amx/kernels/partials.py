"""Attention's results over some of the keys, and how they combine."""

from dataclasses import dataclass

from runtime_host.spec import BLOCK

from ..forms import blocks_for
from ..jit.code import LINE, WORD, Code
from ..jit.maths import exp2_falling
from ..jit.values import F32, I64, Value
from .heads import Heads
from .rows import operands

FLOOR = -1e30
"""The largest score of no keys: finite, so that it can be subtracted from itself."""


class Partials:
    """The layout of a partial: the weighted sum of values, the largest score, and the sum of the weights."""

    def __init__(self, head_size: int) -> None:
        self.largest = blocks_for(head_size) * BLOCK * 4
        self.weight, self.bytes = self.largest + 4, self.largest + LINE

    def clear(self, k: Code, partial: Value) -> None:
        for at in range(0, self.largest, BLOCK * 4):
            k.store(k.number(0.0, BLOCK), partial + at)
        k.store(k.number(FLOOR), partial + self.largest)
        k.store(k.number(0.0), partial + self.weight)

    def fold(self, k: Code, into: Value, partial: Value) -> None:
        """Folding in an empty partial, or into one, changes no bit."""
        ours, theirs = k.load(F32, into + self.largest), k.load(F32, partial + self.largest)
        largest = ours.at_least(theirs)
        shares = exp2_falling(k, k.join([ours, theirs]) - largest)
        for at, lanes in (*((at, BLOCK) for at in range(0, self.largest, BLOCK * 4)), (self.weight, None)):
            k.store(
                k.fma(k.load(F32, into + at, lanes), shares[0], k.load(F32, partial + at, lanes) * shares[1]), into + at
            )
        k.store(largest, into + self.largest)


@dataclass(frozen=True)
class Merge:
    """A row kernel on (out, partials, slots), where slots are the row's first, the step to its next, and their end."""

    heads: int
    stored: Heads

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        layout, (out, partials, slots) = Partials(self.stored.size), operands(k, arguments, row, 3)
        first, step, end = (k.load(I64, slots + field * WORD) for field in range(3))
        for slot in k.range(first + step, end, step):
            for head in k.range(0, self.heads):
                layout.fold(k, *(partials + (at * self.heads + head) * layout.bytes for at in (first, slot)))
        for head in k.range(0, self.heads):
            partial = partials + (first * self.heads + head) * layout.bytes
            scale = 1.0 / k.load(F32, partial + layout.weight)
            for column, result in self.stored.results(k, partial):
                k.store(result * scale, out + (head * self.stored.size + column) * 4)
