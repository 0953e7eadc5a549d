"""A mixture of experts, which reads only the chosen ones' weights, and each of those once for all its rows.

A *slot* is one row's visit to one expert. `Assign` gives each expert's slots consecutive numbers, so they form a batch
of their own for the ordinary `Product`. `Spread` encodes each row into its slots, `Widen` and `Narrow` run the
experts, and `Combine` adds a row's slots in the order of the experts, so no sum depends on the other rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from runtime_host.spec import BLOCK, Format

from ..forms import blocks_for, form_for
from ..jit.code import WORD, Code, Word
from ..jit.maths import exp
from ..jit.values import F32, I8, I64, Number, Value
from .linear import Product
from .rows import apply, operands

BLOCK_BYTES = BLOCK * 4


class Group(NamedTuple):
    """An expert's slots."""

    rows: Word
    first: Word
    expert: Word


class Visit(NamedTuple):
    """A row has `count` of these. Those that it does not use come last, and have no group."""

    group: Word
    """The address of its expert's Group."""
    index: Word
    """Among that expert's slots."""


class Matrix(NamedTuple):
    product: Word
    """The address of the kernel for its format."""
    table: Word
    encoded: Word
    """The slots that it multiplies."""


@dataclass(frozen=True)
class Choice:
    """Route, as a row kernel on (out, logits)."""

    width: int
    count: int
    normalise: bool

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        (out, logits), size = operands(k, arguments, row, 2), blocks_for(self.width) * BLOCK_BYTES
        left, every, kept = k.stack(size), k.variable(0.0, BLOCK), k.variable(0.0)
        for column, lanes in k.blocks(self.width):
            k.store(k.load(F32, logits + column * 4, lanes).pad(BLOCK, -math.inf), left + column * 4)
        top = _largest(k, left, size)
        for at in k.range(0, size, BLOCK_BYTES):
            every.set(every + exp(k, k.load(F32, left + at, BLOCK) - top))
            k.store(k.number(0.0, BLOCK), out + at)
        for _ in k.range(0, self.count):
            best, place = _largest(k, left, size), k.variable(size - 4)
            for at in k.range(0, size, BLOCK_BYTES):
                for lane in k.lanes_of(k.load(F32, left + at, BLOCK).equals(best)):
                    place.set(place.at_most(at + lane * 4))
            odds = exp(k, best - top)
            k.store(k.load(F32, out + place) + odds, out + place)
            k.store(k.number(-math.inf), left + place)
            kept.set(kept + odds)
        total = kept + every.sum() * 0.0 if self.normalise else every.sum()  # Either way, a NaN gets into it.
        for at in k.range(0, size, BLOCK_BYTES):
            k.store(k.load(F32, out + at, BLOCK) / total, out + at)


def _largest(k: Code, start: Value, size: int) -> Value:
    best = k.variable(-math.inf, BLOCK)
    for at in k.range(0, size, BLOCK_BYTES):
        best.set(best.at_least(k.load(F32, start + at, BLOCK)))
    return best.max()


@dataclass(frozen=True)
class Assign:
    """One task. It fills in each row's Visits and each expert's Group, and lists the Groups that have slots."""

    experts: int
    count: int
    spare: int
    """Slots left after each expert's, for a tile to overrun."""

    class Arguments(NamedTuple):
        rows: Word
        """The address of their count."""
        shares: Word
        stride: Word
        visits: Word
        groups: Word
        busy: Word
        """The number of Groups that have slots, then their addresses."""

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        a, group_bytes = k.record(self.Arguments, arguments), len(Group._fields) * WORD
        for expert in k.range(0, self.experts):
            k.write(Group(0, 0, expert), a.groups + expert * group_bytes)
        for row in k.range(0, k.load(I64, a.rows)):
            visit, end = (
                k.variable(a.visits + row * visit_bytes(self.count)),
                a.visits + (row + 1) * visit_bytes(self.count),
            )
            for column, lanes in k.blocks(self.experts):
                idle = k.load(F32, a.shares + row * a.stride + column * 4, lanes).pad(BLOCK).equals(0.0)
                for lane in k.lanes_of(idle ^ 1):
                    with k.when(visit < end):
                        group = a.groups + (column + lane) * group_bytes
                        index = k.load(I64, group)
                        k.write(Visit(group, index), visit)
                        k.store(index + 1, group)
                        visit.set(visit + visit_bytes(1))
            for unused in k.range(visit.get(), end, visit_bytes(1)):
                k.write(Visit(0, 0), unused)
        busy, slot = k.variable(0), k.variable(0)
        for at in k.range(a.groups, a.groups + self.experts * group_bytes, group_bytes):
            rows, _, expert = k.record(Group, at)
            with k.when(rows > 0):
                k.write(Group(rows, slot, expert), at)
                slot.set(slot + rows + self.spare)
                busy.set(busy + 1)
                k.store(at, a.busy + busy * WORD)
        k.store(busy, a.busy)


@dataclass(frozen=True)
class Spread:
    """A row kernel on (encoded, x, visits). It encodes each block once, and copies that to the row's slots."""

    format: Format
    width: int
    count: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        form, (encoded, x, visits) = form_for(k.isa, self.format), operands(k, arguments, row, 3)
        blocks = blocks_for(self.width)
        own = k.stack(blocks * form.row_bytes)
        for column, lanes in k.blocks(self.width):
            form.encode(k, k.load(F32, x + column * 4, lanes).pad(BLOCK), own + column // BLOCK * form.row_bytes)
        for group, index in _visits(k, visits, self.count):
            start = _batch(k, self.format, encoded, group, blocks)
            first = form.encoded(start, index, form.group_rows(group.rows), blocks)
            for block in k.range(0, blocks):
                copy = k.load(I8, own + block * form.row_bytes, form.row_bytes)
                k.store(copy, first + block * (form.tile_rows * form.row_bytes))


@dataclass(frozen=True)
class Widen:
    """A task is a panel of one expert's `gate` and the same of its `up`, which give one block of the input of `down`.

    The arguments are followed by those three's Matrix.
    """

    function: str
    formats: tuple[Format, ...]
    width: int
    inner: int

    class Arguments(NamedTuple):
        busy: Word
        products: Word
        """Where in scratch memory the two products go, side by side."""

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        a, panels, blocks = k.record(self.Arguments, arguments), blocks_for(self.inner), blocks_for(self.width)
        *matrices, down = (k.record(Matrix, arguments + len(a) * WORD, n) for n in range(3))
        group, panel, products = _group(k, a.busy, task // panels), task % panels, scratch + a.products
        for side, (matrix, format) in enumerate(zip(matrices, self.formats, strict=False)):
            out = products + side * BLOCK_BYTES
            _multiply(k, matrix, format, group, group.expert * panels + panel, blocks, out, 2 * BLOCK_BYTES, scratch)
        form, start = form_for(k.isa, self.formats[2]), _batch(k, self.formats[2], down.encoded, group, panels)
        height = form.group_rows(group.rows)
        for row in k.range(0, group.rows):
            gate, up = (k.load(F32, products + (2 * row + side) * BLOCK_BYTES, BLOCK) for side in range(2))
            form.encode(k, apply(k, self.function, gate, up), form.encoded(start, row, height, panels, panel))


@dataclass(frozen=True)
class Narrow:
    """A task is a panel of one expert's `down`, whose Matrix follows the arguments."""

    format: Format
    width: int
    inner: int

    class Arguments(NamedTuple):
        busy: Word
        results: Word
        stride: Word

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        a, panels = k.record(self.Arguments, arguments), blocks_for(self.width)
        down, group = k.record(Matrix, arguments + len(a) * WORD), _group(k, a.busy, task // panels)
        panel, out = (
            group.expert * panels + task % panels,
            a.results + group.first * a.stride + task % panels * BLOCK_BYTES,
        )
        _multiply(k, down, self.format, group, panel, blocks_for(self.inner), out, a.stride, scratch)


@dataclass(frozen=True)
class Combine:
    """A row kernel on (out, shares, visits, the slots' results, their stride)."""

    width: int
    count: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, shares, visits, results, stride = operands(k, arguments, row, 5)
        for at in k.range(0, self.width * 4, BLOCK_BYTES):
            k.store(k.number(0.0, BLOCK), out + at)
        for group, index in _visits(k, visits, self.count):
            share, result = k.load(F32, shares + group.expert * 4), results + (group.first + index) * stride
            for at in k.range(0, self.width * 4, BLOCK_BYTES):
                k.store(k.fma(k.load(F32, result + at, BLOCK), share, k.load(F32, out + at, BLOCK)), out + at)


def visit_bytes(count: int) -> int:
    return count * len(Visit._fields) * WORD


def _visits(k: Code, visits: Value, count: int) -> Iterator[tuple[Group, Value]]:
    for number in k.range(0, count):
        group, index = k.record(Visit, visits, number)
        with k.when(group.differs(0)):
            yield k.record(Group, group), index


def _group(k: Code, busy: Value, number: Value) -> Group:
    return k.record(Group, k.load(I64, busy + (number + 1) * WORD))


def _batch(k: Code, format: Format, encoded: Value, group: Group, blocks: int) -> Value:
    """Where a group's encoded slots begin."""
    first: Value = group.first
    return encoded + first * (blocks * form_for(k.isa, format).row_bytes)


def _multiply(
    k: Code,
    matrix: Matrix,
    format: Format,
    group: Group,
    panel: Value,
    blocks: int,
    out: Value,
    stride: Number,
    scratch: Value,
) -> None:
    encoded, table = _batch(k, format, matrix.encoded, group, blocks), matrix.table + panel * WORD
    k.call(
        matrix.product,
        k.write(Product.Arguments(k.write([group.rows]), encoded, table, blocks, out, stride)),
        0,
        scratch,
    )
