"""Recurrences. A task is one part of one segment's state, which stays in the cache while the rows go by in order.

Each row reads the page before it and writes the page after, so there is one path, whether or not they are the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

from runtime_host.spec import BLOCK

from ..jit.code import LINE, WORD, Code, Word
from ..jit.maths import exp
from ..jit.values import F32, I64, Number, Value
from .driver import Hop
from .rows import operands

_FILTERED = 16 * BLOCK
"""Columns in a task of a Filter."""
_AHEAD = 2
"""Rows."""


class Walk(NamedTuple):
    """How a recurrence's arguments begin. `Rows` follow, the result first."""

    segments: Word
    """The address of their count."""
    spans: Word
    hops: Word
    layer: Word


class Span(NamedTuple):
    """A segment's rows."""

    first: Word
    end: Word


class _Task:
    """Segments vary fastest, so that threads get equal shares of a long one."""

    def __init__(self, k: Code, arguments: Value, task: Value) -> None:
        self._k, self._walk, self._operands = k, k.record(Walk, arguments), arguments + len(Walk._fields) * WORD
        segments = k.load(I64, self._walk.segments)
        self.part, self._span = task // segments, k.record(Span, self._walk.spans, task % segments)

    def rows(self, count: int, start: Value, size: int) -> Iterator[tuple[Value, Value, list[Value], list[Value]]]:
        """For each row: where `size` floats of state from `start` are read and written, and its `count` operands.

        Then the operands of a later row, to prefetch: rows lie too far apart for a processor to foresee.
        """
        k = self._k
        for row in k.range(self._span.first, self._span.end):
            hop, offset = k.record(Hop, self._walk.hops, row), self._walk.layer + start * 4
            with k.when(hop.before.equals(0)):
                for at, lanes in k.blocks(size):
                    k.store(k.number(0.0, lanes), hop.after + offset + at * 4)
            before = hop.before.equals(0).where(hop.after, hop.before)
            now, later = (operands(k, self._operands, row + n, count) for n in (0, _AHEAD))
            yield before + offset, hop.after + offset, now, later


@dataclass(frozen=True)
class Filter:
    """CausalConv, on (out, x, weight as [tap, column]). A task's state is [tap, column] too."""

    width: int
    taps: int

    @property
    def parts(self) -> int:
        return -(-self.width // _FILTERED)

    def emit(self, k: Code, arguments: Value, number: Value, scratch: Value) -> None:
        task, (whole, rest) = _Task(k, arguments, number), divmod(self.width, _FILTERED)
        for count, chosen in ((whole and _FILTERED, task.part < whole), (rest, task.part >= whole)):
            if count:
                with k.when(chosen):
                    self._columns(k, task, task.part * _FILTERED, count)

    def _columns(self, k: Code, task: _Task, first: Value, count: int) -> None:
        kept = self.taps - 1
        for before, after, (out, x, weight), later in task.rows(3, first * kept, count * kept):
            for column, lanes in k.blocks(count):
                at, total = (first + column) * 4, k.number(0.0, lanes)
                _prefetch(k, [row + at for row in later[:2]], lanes)
                window = [k.load(F32, before + (column + tap * count) * 4, lanes) for tap in range(kept)]
                for tap, values in enumerate([*window, k.load(F32, x + at, lanes)]):
                    total = k.fma(values, k.load(F32, weight + at + tap * self.width * 4, lanes), total)
                    if tap:
                        k.store(values, after + (column + (tap - 1) * count) * 4)
                k.store(total, out + at)


@dataclass(frozen=True)
class Delta:
    """GatedDelta, on (out, queries, keys, values, log_decay, rate). A task is a head.

    Its matrix lies in *strips* of [key column, 32 value columns]. Strips never meet, one fits the nearest cache, and
    no sum runs across lanes.
    """

    key_size: int
    value_size: int
    sharing: int
    """Heads to each query and key head."""

    def emit(self, k: Code, arguments: Value, number: Value, scratch: Value) -> None:
        task = _Task(k, arguments, number)
        head, shared = task.part, task.part // self.sharing * (self.key_size * 4)
        for column, lanes in k.blocks(self.value_size):
            first, size = head * self.value_size + column, self.key_size * lanes
            for before, after, rows, later in task.rows(6, first * self.key_size, size):
                out, queries, keys, values, log_decay, rate = rows
                _prefetch(k, [row + shared for row in later[1:3]], self.key_size)
                _prefetch(k, [row + first * 4 for row in later[::3]], lanes)
                _prefetch(k, [row + head * 4 for row in later[4:]], 1)
                decay, recalled = exp(k, k.load(F32, log_decay + head * 4)), _Sum(k, self.key_size, lanes)
                for index in recalled:
                    recalled.add(
                        k.load(F32, before + index * (lanes * 4), lanes), k.load(F32, keys + shared + index * 4)
                    )
                error = k.load(F32, values + first * 4, lanes) - recalled.total() * decay
                correction, answer = error * k.load(F32, rate + head * 4), _Sum(k, self.key_size, lanes)
                for index in answer:
                    key, query = (k.load(F32, row + shared + index * 4) for row in (keys, queries))
                    state = k.fma(correction, key, k.load(F32, before + index * (lanes * 4), lanes) * decay)
                    k.store(state, after + index * (lanes * 4))
                    answer.add(state, query)
                k.store(answer.total(), out + first * 4)


def _prefetch(k: Code, starts: list[Value], floats: int) -> None:
    for start, offset in product(starts, range(0, floats * 4, LINE)):
        k.prefetch(start + offset)


class _Sum:
    """A loop that sums `count` products in interleaved chains, enough that no addition waits for the last."""

    def __init__(self, k: Code, count: int, lanes: int) -> None:
        self._k, self._count = k, count
        self._chains = [k.variable(0.0, lanes) for _ in range(k.isa.lanes // 4)]

    def __iter__(self) -> Iterator[Number]:
        whole = self._count - self._count % len(self._chains)
        for start in self._k.range(0, whole, len(self._chains)):
            yield from (start + chain for chain in range(len(self._chains)))
        yield from range(whole, self._count)

    def add(self, vector: Value, factor: Value) -> None:
        self._chains.append(chain := self._chains.pop(0))
        chain.set(self._k.fma(vector, factor, chain))

    def total(self) -> Value:
        return reduce(add, [chain.get() for chain in self._chains])
