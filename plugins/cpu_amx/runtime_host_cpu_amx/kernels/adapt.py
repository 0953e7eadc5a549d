"""Adds each row's low-rank update to a product, in place and in float32.

Neighbouring rows with the same pair of matrices share a pass over it. `down` is kept as [rank / RANKS][input][RANKS]
and `up` as [outputs / BLOCK][rank][BLOCK], so that each is read once, in order, and no sum crosses a vector's lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, Adapt, Format, Weight, encode

from ..forms import blocks_for
from ..jit.code import LINE, Code, Word
from ..jit.values import F32, I16, I32, I64, Value
from ..memory import Arena, address
from .rows import Rows

RANKS = 16
_ROWS = 4
_SUMS = 4
"""A row's sum over its inputs is kept in this many parts, so that it need not wait for each addition."""
_LEAD = 6144


class Pair(NamedTuple):
    matrices: Word
    """`down`, and then `up`."""
    rank: Word
    """Rounded up to a multiple of RANKS."""
    scale: Word
    """The bits of a float32."""


def pack(arena: Arena, ops: Sequence[Adapt]) -> dict[Adapt, list[Pair]]:
    """In the order that one phase reads them, so that prefetching runs on from one pair into the next."""
    pairs: dict[Adapt, list[Pair]] = {op: [] for op in ops}
    for number, op in sorted(((n, each) for each in ops for n in range(len(each.scales))), key=itemgetter(0)):
        pairs[op].append(_pack(arena, op.downs[number], op.ups[number], op.scales[number], Update.of(op).format))
    return pairs


def _pack(arena: Arena, down: Weight, up: Weight, scale: float, format: Format) -> Pair:
    def panels(matrix: NDArray[Any], height: int, spare: int) -> NDArray[Any]:
        padded = np.pad(matrix, ((0, -len(matrix) % height), (0, spare)))
        return padded.reshape(-1, height, padded.shape[1]).swapaxes(1, 2).ravel()

    spare = -down.shape[0] % RANKS
    values = encode(np.concatenate([panels(down.floats(), RANKS, 0), panels(up.floats(), BLOCK, spare)]), format)
    matrices = arena.array(len(values), values.dtype)
    matrices[:] = values
    return Pair(address(matrices), down.shape[0] + spare, int(np.float32(scale).view(np.int32)))


def scratch_bytes(rank: int) -> int:
    return (rank + RANKS) * _ROWS * 4


@dataclass(frozen=True)
class Update:
    """A task is a row. It does the work of those after it that share its pass, and their own tasks do nothing.

    The arguments are followed by the Rows of the product, of `x` and of the choice.
    """

    format: Format
    inputs: int
    outputs: int

    class Arguments(NamedTuple):
        rows: Word
        """The address of their count."""
        pairs: Word
        count: Word

    @classmethod
    def of(cls, op: Adapt) -> "Update":
        narrow = all(weight.format == "bf16" for weight in op.downs + op.ups)
        return cls("bf16" if narrow else "f32", op.x.width, op.width)

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        a = k.record(self.Arguments, arguments)
        out, x, choices = (k.record(Rows, arguments + len(a) * 8, index) for index in range(3))

        def number(of: Value) -> Value:
            choice = k.load(F32, choices.address + of * choices.stride)
            whole = (choice + 2.0**23).view(I32).to(I64) & 0x7FFFFF  # The nearest integer.
            whole = (whole.to(F32) > choice).where(whole - 1, whole)
            count: Value = a.count
            return ((choice >= 0.0) & (choice < count.to(F32))).where(whole, -1)

        own, height = number(row), k.variable(1)
        with k.when((own >= 0) & ((row % _ROWS).equals(0) | number((row - 1).at_least(0)).differs(own))):
            end = (row - row % _ROWS + _ROWS).at_most(k.load(I64, a.rows))
            with k.repeat(lambda: (row + height < end) & number((row + height).at_most(end - 1)).equals(own)):
                height.set(height + 1)
            for rows in k.cases(height.get(), range(1, _ROWS + 1)):
                xs, outs = ([each.address + (row + n) * each.stride for n in range(rows)] for each in (x, out))
                self._pass(k, k.record(Pair, a.pairs, own), xs, outs, scratch)

    def _pass(self, k: Code, pair: Pair, xs: list[Value], outs: list[Value], scratch: Value) -> None:
        at = k.variable(pair.matrices)

        def following(lanes: int) -> Value:
            size = lanes * (2 if self.format == "bf16" else 4)
            for line in range(0, size, LINE):
                k.prefetch(at + (_LEAD + line))
            values = (
                (k.load(I16, at, lanes).to(I32) << 16).view(F32) if self.format == "bf16" else k.load(F32, at, lanes)
            )
            at.set(at + size)
            return values

        def add_inputs(first: Value, count: int) -> None:
            for part in range(count):
                weights = following(RANKS)
                for x, own in zip(xs, parts, strict=True):
                    own[part].set(k.fma(weights, k.load(F32, x + (first + part) * 4), own[part]))

        def hidden(row: int, rank: Value) -> Value:
            ranks: Value = pair.rank
            return scratch + (ranks * row + rank) * 4

        for rank in k.range(0, pair.rank, RANKS):
            parts = [[k.variable(0.0, RANKS) for _ in range(_SUMS)] for _ in xs]
            for first in k.range(0, self.inputs - self.inputs % _SUMS, _SUMS):
                add_inputs(first, _SUMS)
            add_inputs(k.number(self.inputs - self.inputs % _SUMS), self.inputs % _SUMS)
            for row, (a, b, c, d) in enumerate(parts):
                k.store(((a + b) + (c + d)) * pair.scale.to(I32).view(F32), hidden(row, rank))
        for column in k.range(0, blocks_for(self.outputs) * BLOCK * 4, BLOCK * 4):
            sums = [k.variable(0.0, BLOCK) for _ in outs]
            for rank in k.range(0, pair.rank):
                weights = following(BLOCK)
                for row, total in enumerate(sums):
                    total.set(k.fma(weights, k.load(F32, hidden(row, rank)), total))
            for out, total in zip(outs, sums, strict=True):
                k.store(k.load(F32, out + column, BLOCK) + total, out + column)
