"""Paged attention.

In a page, one layer's head is two small matrices in the layout of `forms`: the keys, with a token to each output, and
the values, with a token to each input. Scores and their weighted sum are then the same tile as a weight product.

Keys are taken in *spans*, fixed by absolute position. Each span gives a *partial* result of its own, and partials are
folded in order of position. The bits are therefore the same whether one task takes all of a row's spans, as in
prefill, or each span is a task, as in decode. A *line* is one query head of one row.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes

from runtime_host.spec import BLOCK, FLOAT_TYPES, PAGE_TOKENS, Format

from ..jit.code import LINE, WORD, Code, Word
from ..jit.isa import Isa
from ..jit.values import F32, I32, I64, Number, Value
from .forms import FloatForm, blocks_for
from .maths import LOG2_E, exp2_falling
from .rows import operands
from .tile import tiles

SPAN_PAGES = 8
SPAN = SPAN_PAGES * PAGE_TOKENS
ITEM_ROWS = 16
"""The most rows in a task. They take each span in turn while it is in the cache."""
_FLOOR = -1e30
"""The largest score of no keys: finite, so that it can be subtracted from itself."""


@dataclass(frozen=True)
class Heads:
    """The layout of one layer's stored heads, and of partial results."""

    format: Format
    count: int
    size: int

    @property
    def blocks(self) -> int:
        return blocks_for(self.size)

    def form(self, isa: Isa) -> FloatForm:
        return FloatForm(isa, self.format)

    def head_bytes(self, isa: Isa) -> int:
        return 2 * self.blocks * self.form(isa).block_bytes

    @property
    def partial_bytes(self) -> int:
        """A partial is the weighted sum of values, then the largest score and the sum of the weights."""
        return self.blocks * BLOCK * 4 + LINE

    def clear(self, k: Code, partial: Value) -> None:
        for block in range(self.blocks):
            k.store(k.number(0.0, BLOCK), partial + block * BLOCK * 4)
        self.set_totals(k, partial, k.number(_FLOOR), k.number(0.0))

    def totals(self, k: Code, partial: Value) -> tuple[Value, Value]:
        start = partial + self.blocks * BLOCK * 4
        return k.load(F32, start), k.load(F32, start + 4)

    def set_totals(self, k: Code, partial: Value, largest: Value, weight: Value) -> None:
        k.store(largest, partial + self.blocks * BLOCK * 4)
        k.store(weight, partial + self.blocks * BLOCK * 4 + 4)

    def fold(self, k: Code, into: Value, partial: Value) -> None:
        """Folding in an empty partial, or into one, changes no bit."""
        (ours, our_weight), (theirs, their_weight) = self.totals(k, into), self.totals(k, partial)
        largest = ours.at_least(theirs)
        shares = exp2_falling(k, k.join([ours, theirs]) - largest)
        for at in range(0, self.blocks * BLOCK * 4, BLOCK * 4):
            k.store(
                k.fma(k.load(F32, into + at, BLOCK), shares[0], k.load(F32, partial + at, BLOCK) * shares[1]), into + at
            )
        self.set_totals(k, into, largest, k.fma(our_weight, shares[0], their_weight * shares[1]))


@dataclass(frozen=True)
class Keep:
    """A row kernel on (keys, values, layer's offset in a page, place). A place is a page's address and a token in it."""

    heads: Heads

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        heads, form = self.heads, self.heads.form(k.isa)
        keys, values, layer, place = operands(k, arguments, row, 4)
        page, token = k.load(I64, place) + layer, k.load(I64, place + WORD)
        limit = float(ml_dtypes.finfo(FLOAT_TYPES[heads.format]).max)
        for head in k.range(0, heads.count):
            for column, lanes in k.blocks(heads.size):
                key, value = (
                    k.load(F32, x + (head * heads.size + column) * 4, lanes).pad(BLOCK) for x in (keys, values)
                )
                block = page + head * heads.head_bytes(k.isa) + column // BLOCK * form.block_bytes
                # Values that are masked or stale get a weight of zero, so they must be finite. The key carries a fault.
                finite = k.overloaded("fabs", value) <= limit
                form.set_output(k, block, token, finite.where(key, math.nan))
                form.set_input(k, block + heads.blocks * form.block_bytes, token, finite.where(value, 0.0))


class Item(NamedTuple):
    """Some rows of one sequence, against some of its spans."""

    row: Word
    rows: Word
    end: Word
    """Past the last key that the first row sees."""
    table: Word
    """The address of the sequence's page numbers."""
    first_span: Word
    end_span: Word
    slot: Word
    """Where the first row's partials go. The other rows' follow."""


@dataclass(frozen=True)
class Attention:
    """A task is one Item, for the query heads that share one stored head."""

    heads: Heads
    group: int
    scale: float
    causal: bool
    window: int | None

    class Arguments(NamedTuple):
        count: Word
        """The address of the number of items."""
        items: Word
        queries: Word
        stride: Word
        pool: Word
        """The address of the pool's address."""
        page_bytes: Word
        layer: Word
        partials: Word

    def scratch_bytes(self) -> int:
        return (
            8 * (2 * SPAN * 4 + self.heads.partial_bytes) + (ITEM_ROWS * self.group + 8) * self.heads.blocks * BLOCK * 4
        )

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        heads, form, a = self.heads, self.heads.form(k.isa), k.record(self.Arguments, arguments)
        scores, weights = scratch, scratch + form.tile_rows * SPAN * 4
        fresh = weights + form.tile_rows * SPAN * 4
        queries = fresh + form.tile_rows * heads.partial_bytes
        count, stored = k.load(I64, a.count), k.load(I64, a.pool) + a.layer
        head, item, next_item = (
            task // count,
            k.record(Item, a.items, task % count),
            k.record(Item, a.items, (task + 1) % count),
        )
        lines, values = item.rows * self.group, heads.blocks * form.block_bytes

        def page(table: Value, index: Value, head: Value) -> Value:
            address: Value = stored + k.load(I64, table + index * WORD) * a.page_bytes + head * heads.head_bytes(k.isa)
            return address

        def partial(line: Value) -> Value:
            index = (item.slot + line // self.group) * heads.count * self.group + head * self.group + line % self.group
            address: Value = a.partials + index * heads.partial_bytes
            return address

        def visible(line: Value) -> tuple[Value, Value]:
            end = item.end + line // self.group if self.causal else item.end
            return (end - self.window).at_least(0) if self.window else k.number(0), end

        for line in k.range(0, lines):
            source = a.queries + (item.row + line // self.group) * a.stride
            source += (head * self.group + line % self.group) * (heads.size * 4)
            for column, lanes in k.blocks(heads.size):
                query = k.load(F32, source + column * 4, lanes).pad(BLOCK) * (self.scale * LOG2_E)
                form.encode(
                    k,
                    query,
                    form.encoded(queries, line, heads.blocks) + column // BLOCK * (form.tile_rows * form.row_bytes),
                )
            heads.clear(k, partial(line))

        for span in k.range(item.first_span, item.end_span):
            # Scoring a span prefetches its values, and summing those prefetches the keys that come next.
            more = span + 1 < item.end_span
            next_table = more.where(
                item.table + (span + 1) * (SPAN_PAGES * WORD),
                next_item.table + next_item.first_span * (SPAN_PAGES * WORD),
            )
            next_head, table = more.where(head, (task + 1) // count), item.table + span * (SPAN_PAGES * WORD)
            for first in k.range(0, lines, form.tile_rows):
                size, origin = (lines - first).at_most(form.tile_rows), span * SPAN
                start = (visible(first)[0] - origin).at_least(0) // PAGE_TOKENS
                end = (visible(first + size - 1)[1] - origin + (PAGE_TOKENS - 1)).at_most(SPAN) // PAGE_TOKENS
                with k.when(start < end):
                    x = queries + first * (heads.blocks * form.row_bytes)
                    for rows in k.cases(size, range(1, form.tile_rows + 1)):
                        for index in k.range(start, end):
                            keys = page(table, index, head)
                            ahead = k.variable(keys + values)
                            for tile in tiles(k, form, rows):
                                for block in k.range(0, heads.blocks):
                                    tile.add(x, block, keys + block * form.block_bytes, ahead)
                                tile.store(scores + index * (PAGE_TOKENS * 4), SPAN * 4)
                    for line in k.range(0, size):
                        low, high = (key - origin for key in visible(first + line))
                        totals = _softmax(
                            k, form, scores + line * (SPAN * 4), weights + line * form.row_bytes, start, end, low, high
                        )
                        heads.set_totals(k, fresh + line * heads.partial_bytes, *totals)
                    for rows in k.cases(size, range(1, form.tile_rows + 1)):
                        for offset in k.range(0, values, form.block_bytes):
                            for tile in tiles(k, form, rows):
                                for index in k.range(start, end):
                                    ahead = k.variable(page(next_table, index, next_head) + offset)
                                    tile.add(weights, index, page(table, index, head) + values + offset, ahead)
                                tile.store(fresh + offset // form.block_bytes * (BLOCK * 4), heads.partial_bytes)
                    for line in k.range(0, size):
                        heads.fold(k, partial(first + line), fresh + line * heads.partial_bytes)


def _softmax(
    k: Code, form: FloatForm, scores: Value, weights: Value, start: Value, end: Value, low: Value, high: Value
) -> tuple[Value, Value]:
    """Encode one line's weights for pages `start` to `end` of a span, of which it sees keys `low` to `high`."""

    def load(index: Number) -> Value:
        return k.load(F32, scores + index * (PAGE_TOKENS * 4), PAGE_TOKENS)

    with k.when((low > start * PAGE_TOKENS) | (high < end * PAGE_TOKENS)):
        for index in k.range(start, end):
            key = k.counting(PAGE_TOKENS) + (index * PAGE_TOKENS).to(I32)
            seen = (key >= low.to(I32)) & (key < high.to(I32))
            k.store(seen.where(load(index), -math.inf), scores + index * (PAGE_TOKENS * 4))
    maxima, total = k.variable(_FLOOR, PAGE_TOKENS), k.variable(0.0, PAGE_TOKENS)
    for index in k.range(start, end):
        maxima.set(maxima.at_least(load(index)))
    largest = maxima.max()
    for index in k.range(start, end):
        weight = exp2_falling(k, load(index) - largest)
        total.set(total + weight)
        form.encode(k, weight, weights + index * (form.tile_rows * form.row_bytes))
    return largest, total.sum()


@dataclass(frozen=True)
class Merge:
    """A row kernel on (out, partials, slots), where slots are the row's first, the step to its next, and their end."""

    heads: Heads
    group: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        heads, count = self.heads, self.heads.count * self.group
        out, partials, slots = operands(k, arguments, row, 3)
        first, step, end = (k.load(I64, slots + field * WORD) for field in range(3))
        for slot in k.range(first + step, end, step):
            for head in k.range(0, count):
                heads.fold(k, *(partials + (at * count + head) * heads.partial_bytes for at in (first, slot)))
        for head in k.range(0, count):
            partial = partials + (first * count + head) * heads.partial_bytes
            scale = 1.0 / heads.totals(k, partial)[1]
            for column, lanes in k.blocks(heads.size):
                k.store(k.load(F32, partial + column * 4, lanes) * scale, out + (head * heads.size + column) * 4)
