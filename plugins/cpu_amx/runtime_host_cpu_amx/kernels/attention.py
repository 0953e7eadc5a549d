"""Paged attention.

Keys are taken in *spans*, fixed by absolute position. Each span gives a partial result of its own, and partials are
folded in order of position. The bits are therefore the same whether one task takes all of a row's spans, as in
prefill, or each span is a task, as in decode. A *line* is one query head of one row.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from runtime_host.spec import BLOCK, PAGE_TOKENS

from ..forms import MOST_TILE_ROWS, FloatForm
from ..jit.code import WORD, Code, Word
from ..jit.maths import LOG2_E, exp2_falling, exp2_for_bf16
from ..jit.values import F32, I32, I64, Value
from .heads import Heads
from .partials import FLOOR, Partials

SPAN_PAGES = 16
SPAN = SPAN_PAGES * PAGE_TOKENS
ITEM_ROWS = 16
"""The most rows in a task. They take each span in turn while it is in the cache."""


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

    class Arguments(NamedTuple):
        item_count: Word
        """Its address."""
        items: Word
        queries: Word
        stride: Word
        pool: Word
        """The address of the pool's address."""
        page_bytes: Word
        layer: Word
        partials: Word
        window: Word
        """It is no constant, so that the code which was verified on a short one is the code that serves."""

    def scratch_bytes(self) -> int:
        partial = Partials(self.heads.size).bytes
        return MOST_TILE_ROWS * (2 * SPAN * 4 + partial) + (ITEM_ROWS * self.group + MOST_TILE_ROWS) * 2 * partial

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        _Task(self, k, k.record(self.Arguments, arguments), task, scratch).run()


class _Span(NamedTuple):
    table: Value
    head: Value


class _Task:
    def __init__(self, kernel: Attention, k: Code, a: Attention.Arguments, task: Value, scratch: Value) -> None:
        self.kernel, self.k, self.a, self.heads, self.group = kernel, k, a, kernel.heads, kernel.group
        self.keys, self.values = self.heads.forms(k.isa)
        self.page_bytes: Value = a.page_bytes
        self.key_bytes, self.head_bytes = self.heads.key_bytes(k.isa), self.heads.head_bytes(k.isa)
        self.layout, height = Partials(self.heads.size), self.keys.tile_rows
        self.scores, self.weights, self.fresh = (scratch + part * height * SPAN * 4 for part in range(3))
        self.queries = self.fresh + height * self.layout.bytes
        self.partials: Value = a.partials
        self.stored: Value = k.load(I64, a.pool) + a.layer
        count = k.load(I64, a.item_count)
        self.head, self.item = task // count, k.record(Item, a.items, task % count)
        following = k.record(Item, a.items, (task + 1) % count)
        self.next_task = _Span(following.table + following.first_span * (SPAN_PAGES * WORD), (task + 1) // count)

    def run(self) -> None:
        k, item, lines, height = self.k, self.item, self.item.rows * self.group, self.keys.tile_rows
        for line in k.range(0, lines):
            self._encode_query(line)
            self.layout.clear(k, self._partial(line))
        with self.keys.prepared(k):
            for number in k.range(item.first_span, item.end_span):
                span, origin = _Span(item.table + number * (SPAN_PAGES * WORD), self.head), number * SPAN
                next_span = _Span(span.table + SPAN_PAGES * WORD, self.head)
                following = _Span(*map((number + 1 < item.end_span).where, next_span, self.next_task))
                for first in k.range(0, lines, height):
                    size = (lines - first).at_most(height)
                    start = (self._visible(first)[0] - origin).at_least(0) // PAGE_TOKENS
                    end = (self._visible(first + size - 1)[1] - origin + (PAGE_TOKENS - 1)).at_most(SPAN) // PAGE_TOKENS
                    with k.when(start < end):
                        self._score(span, first, size, start, end)
                        self._mask(origin, first, size, start, end)
                        self._soften(size, start, end)
                        self._mix(span, following, first + size >= lines, size, start, end)
                        for line in k.range(0, size):
                            self.layout.fold(k, self._partial(first + line), self.fresh + line * self.layout.bytes)

    def _encode_query(self, line: Value) -> None:
        k, heads = self.k, self.heads
        row = self.a.queries + (self.item.row + line // self.group) * self.a.stride
        for block, query in heads.query_blocks(k, row + self._query_head(line) * (heads.size * 4)):
            address = self.keys.encoded(self.queries, line, self.keys.tile_rows, heads.key_blocks, block)
            self.keys.encode(k, query * (self.kernel.scale * LOG2_E), address)

    def _score(self, span: _Span, first: Value, size: Value, start: Value, end: Value) -> None:
        """The span's first lines fetch its values from memory meanwhile. For later ones, all is in the cache."""
        k, form = self.k, self.keys
        x = self.queries + first * (self.heads.key_blocks * form.row_bytes)
        for index in k.range(start, end):
            keys = self._page(span, index)
            near = self._page(span, (index + 1).at_most(end - 1))
            ahead = k.variable(first.equals(0).where(keys + self.key_bytes, near))
            for tile in form.tiles(k, size):
                for block in k.range(0, self.heads.key_blocks):
                    tile.add(x, block, keys + block * form.block_bytes, ahead)
                tile.store(self.scores + index * (PAGE_TOKENS * 4), SPAN * 4)

    def _mask(self, origin: Value, first: Value, size: Value, start: Value, end: Value) -> None:
        k = self.k
        for line in k.range(0, size):
            low, high = (key - origin for key in self._visible(first + line))
            with k.when((low > start * PAGE_TOKENS) | (high < end * PAGE_TOKENS)):
                for index in k.range((low > 0).where(start, high.at_least(0) // PAGE_TOKENS), end):
                    key, at = k.counting(PAGE_TOKENS) + (index * PAGE_TOKENS).to(I32), self._scores_at(line, index)
                    seen = (key >= low.to(I32)) & (key < high.to(I32))
                    k.store(seen.where(k.load(F32, at, PAGE_TOKENS), -math.inf), at)

    def _soften(self, size: Value, start: Value, end: Value) -> None:
        """Turn scores into weights. The two passes are apart so that one line's latency hides behind the next's."""
        k, layout, form = self.k, self.layout, self.values
        exp2 = exp2_for_bf16 if isinstance(form, FloatForm) and form.native else exp2_falling
        for line in k.range(0, size):
            maxima = k.variable(FLOOR, PAGE_TOKENS)
            for index in k.range(start, end):
                maxima.set(maxima.at_least(k.load(F32, self._scores_at(line, index), PAGE_TOKENS)))
            k.store(maxima.max(), self.fresh + line * layout.bytes + layout.largest)
        for line in k.range(0, size):
            partial = self.fresh + line * layout.bytes
            largest, total = k.load(F32, partial + layout.largest).splat(PAGE_TOKENS), k.variable(0.0, PAGE_TOKENS)
            for index in k.range(start, end):
                weight = exp2(k, k.load(F32, self._scores_at(line, index), PAGE_TOKENS) - largest)
                total.set(total + weight)
                form.encode(k, weight, self.weights + (index * form.tile_rows + line) * form.row_bytes)
            k.store(total.sum(), partial + layout.weight)

    def _mix(self, span: _Span, following: _Span, last: Value, size: Value, start: Value, end: Value) -> None:
        """Sum the values. The span's last lines fetch the keys that come next meanwhile."""
        k, form = self.k, self.values

        def wanted(index: Value) -> Value:
            near = self._page(span, (index + 1).at_most(end - 1)) + self.key_bytes
            return last.where(self._page(following, index.at_most(end - 1)), near)

        for block in k.range(0, self.heads.blocks):
            offset = block * form.block_bytes
            for tile in form.tiles(k, size):
                # It is found a page early, or LLVM would fill the wait for it with more loads than there are registers.
                ahead = k.variable(wanted(start) + offset)
                for index in k.range(start, end):
                    tile.add(self.weights, index, self._page(span, index) + self.key_bytes + offset, ahead)
                    ahead.set(wanted(index + 1) + offset)
                tile.store(self.fresh + block * (BLOCK * 4), self.layout.bytes)

    def _page(self, span: _Span, index: Value) -> Value:
        return self.stored + self.k.load(I64, span.table + index * WORD) * self.page_bytes + span.head * self.head_bytes

    def _query_head(self, line: Value) -> Value:
        return self.head * self.group + line % self.group

    def _partial(self, line: Value) -> Value:
        slot: Value = line // self.group + self.item.slot
        return self.partials + (slot * (self.heads.count * self.group) + self._query_head(line)) * self.layout.bytes

    def _scores_at(self, line: Value, index: Value) -> Value:
        return self.scores + (line * SPAN + index * PAGE_TOKENS) * 4

    def _visible(self, line: Value) -> tuple[Value, Value]:
        end = self.item.end + line // self.group if self.kernel.causal else self.item.end
        return (end - self.a.window).at_least(0), end
