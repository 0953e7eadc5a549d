"""Computes each row's low-rank update to a product, in float32.

In a batch the product is bound by arithmetic, and the updates by memory. So they share tasks: each task multiplies a
panel while it fetches the matrices of its share of the rows, and then makes the updates whose matrices have all come.

Neighbouring rows with the same pair of matrices share a pass over it. `down` is kept as [rank / RANKS][input][RANKS]
and `up` as [outputs / BLOCK][rank][BLOCK], so that each is read once, in order, and no sum crosses a vector's lanes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCK, Adapt, Format, Weight, encode

from ..forms import blocks_for
from ..jit.code import LINE, WORD, Code, Word
from ..jit.values import F32, I16, I32, I64, Value
from ..memory import Arena, address
from .rows import Rows

RANKS = 16
_ROWS = 4
_SUMS = 4
"""A row's sum over its inputs is kept in this many parts, so that it need not wait for each addition."""
_LEAD = 6144
_LINES = 16
"""How many a Forerunner fetches for each block of a product."""


class Pair(NamedTuple):
    matrices: Word
    """`down`, and then `up`."""
    rank: Word
    """Rounded up to a multiple of RANKS."""
    scale: Word
    """The bits of a float32."""
    size: Word
    """In bytes."""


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
    return Pair(address(matrices), down.shape[0] + spare, int(np.float32(scale).view(np.int32)), matrices.nbytes)


def scratch_bytes(rank: int) -> int:
    return (rank + RANKS) * _ROWS * 4


class _Choices(NamedTuple):
    """Each row's number of a pair, and the passes that those make."""

    k: Code
    column: Rows
    pairs: Value
    rows: Value

    def number(self, row: Value) -> Value:
        choice = self.k.load(F32, self.column.address + row * self.column.stride)
        whole = (choice + 2.0**23).view(I32).to(I64) & 0x7FFFFF  # The nearest integer.
        whole = (whole.to(F32) > choice).where(whole - 1, whole)
        return ((choice >= 0.0) & (choice < self.pairs.to(F32))).where(whole, -1)

    def around(self, row: Value) -> tuple[Value, Value, Value]:
        """A row's number, and where its pass begins and ends."""
        k, own, least = self.k, self.number(row), row - row % _ROWS
        first, end, most = k.variable(row), k.variable(row + 1), (least + _ROWS).at_most(self.rows)
        with k.repeat(lambda: (first > least) & self.number((first - 1).at_least(least)).equals(own)):
            first.set(first - 1)
        with k.repeat(lambda: (end < most) & self.number(end.at_most(most - 1)).equals(own)):
            end.set(end + 1)
        return own, first.get(), end.get()


class Forerunner:
    """Fetches, from within a product, its task's share of the Updates' matrices."""

    class Arguments(NamedTuple):
        panels: Word
        bundles: Word
        """For each number, where its pairs begin and their size."""
        count: Word
        choices: Word
        stride: Word

    def __init__(self, k: Code, arguments: Value, task: Value, rows: Value, steps: Value) -> None:
        a = k.record(self.Arguments, arguments)
        own, first, end = _Choices(k, Rows(a.choices, a.stride), a.count, rows).around(task * rows // a.panels)
        start, size = (k.load(I64, a.bundles + (own.at_least(0) * 2 + field) * WORD) for field in range(2))
        parts = (end - first) * a.panels
        self._k, self._at = k, k.variable(start + size * (task * rows - first * a.panels) // parts)
        self._pace = (own >= 0).where((size * rows // (parts * steps * _LINES) + 1).at_most(LINE), 0)

    @staticmethod
    def bundles(pairs: Iterable[Sequence[Pair]]) -> Iterator[Word]:
        for bundle in zip_longest(*pairs):
            present = [pair for pair in bundle if pair]
            yield from (present[0].matrices, sum(pair.size for pair in present))

    def step(self) -> None:
        for _ in range(_LINES):
            self._k.prefetch(self._at, level=2)
            self._at.set(self._at + self._pace)


@dataclass(frozen=True)
class Update:
    """A task makes the passes whose last rows are in its share. A row with no pair gets -0, which adds nothing.

    The arguments are followed by the Rows of the update, of `x` and of the choice.
    """

    format: Format
    inputs: int
    outputs: int

    class Arguments(NamedTuple):
        rows: Word
        """The address of their count."""
        tasks: Word
        pairs: Word
        count: Word

    @classmethod
    def of(cls, op: Adapt) -> "Update":
        narrow = all(weight.format == "bf16" for weight in op.downs + op.ups)
        return cls("bf16" if narrow else "f32", op.x.width, op.width)

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        a = k.record(self.Arguments, arguments)
        out, x, choices = (k.record(Rows, arguments + len(a) * 8, index) for index in range(3))

        chosen = _Choices(k, choices, a.count, k.load(I64, a.rows))
        for row in k.range(task * chosen.rows // a.tasks, (task + 1) * chosen.rows // a.tasks):
            own, first, end = chosen.around(row)
            with k.when(own < 0):
                for column in k.range(0, blocks_for(self.outputs) * BLOCK * 4, BLOCK * 4):
                    k.store(k.number(-0.0, BLOCK), out.address + row * out.stride + column)
            with k.when((own >= 0) & end.equals(row + 1)):
                for rows in k.cases(end - first, range(1, _ROWS + 1)):
                    xs, outs = ([each.address + (first + n) * each.stride for n in range(rows)] for each in (x, out))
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
                k.store(total, out + column)
