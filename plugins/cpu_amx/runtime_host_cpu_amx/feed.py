"""Writes each Batch where a program's kernels read it. Only what the program has asked for is written."""

from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from runtime_host.spec import PAGE_TOKENS, Attend, Batch, Segment

from .jit.code import WORD
from .kernels.attention import ITEM_ROWS, SPAN, SPAN_PAGES, Item
from .kernels.driver import Hop
from .kernels.recurrent import Span
from .kernels.rows import Rows
from .memory import Arena, address
from .pools import Pool

SPARE_SLOTS = 2048
"""Room for partial results beyond one to a row, so that the spans of short segments can be tasks of their own."""


class Counts(NamedTuple):
    rows: int
    picks: int
    any_rows: int
    any_picks: int
    segments: int


class AttentionPlan(NamedTuple):
    """Addresses."""

    item_count: int
    items: int
    slots: Rows


class Feed:
    def __init__(self, arena: Arena, most_rows: int, most_picks: int) -> None:
        self._arena, self.most_rows, self.most_picks = arena, most_rows, most_picks
        self._counts = arena.array(len(Counts._fields), np.int64)
        self.counts = Counts(*(address(self._counts) + WORD * field for field in range(len(self._counts))))
        """The addresses of the counts."""
        self.writers: list[Callable[[Batch], None]] = []
        self._tables: dict[Hashable, Rows] = {}
        self._plans: dict[Hashable, AttentionPlan] = {}

    def write(self, batch: Batch) -> Counts:
        rows, picks = sum(segment.rows for segment in batch.segments), len(batch.picks)
        if rows > self.most_rows or picks > self.most_picks:
            raise ValueError(f"{rows} rows and {picks} picks are more than this program was compiled for")
        self._counts[:] = counts = Counts(rows, picks, rows > 0, picks > 0, len(batch.segments))
        for writer in self.writers:
            writer(batch)
        return counts

    def table(self, key: Hashable, words: int, content: Callable[[Batch], Sequence[int]]) -> Rows:
        """A table with some words for each row, pick or segment."""
        if key not in self._tables:
            array = self._arena.array(max(self.most_rows, self.most_picks) * words, np.int64)

            def write(batch: Batch) -> None:
                values = content(batch)
                array[: len(values)] = values

            self.writers.append(write)
            self._tables[key] = Rows(address(array), words * WORD)
        return self._tables[key]

    def tokens(self) -> Rows:
        return self.table("tokens", 1, lambda batch: batch.tokens)

    def picks(self) -> Rows:
        return self.table("picks", 1, lambda batch: batch.picks)

    def positions(self) -> Rows:
        return self.table("positions", 1, lambda b: [at + n for at, rows, _ in b.segments for n in range(rows)])

    def spans(self) -> Rows:
        """For each segment, a Span."""

        def content(batch: Batch) -> list[int]:
            return list(chain(*pairwise(accumulate((segment.rows for segment in batch.segments), initial=0))))

        return self.table("spans", len(Span._fields), content)

    def places(self, pool: Pool) -> Rows:
        """For each row, the address of its page and its token in the page."""

        def content(batch: Batch) -> list[int]:
            words: list[int] = []
            for position, rows, extents in batch.segments:
                pages = extents[pool.space.name].pages
                for at in range(position, position + rows):
                    words += pool.address + pages[at // PAGE_TOKENS] * pool.page_bytes, at % PAGE_TOKENS
            pool.wanted = max(pool.wanted, max(words[::2], default=0) + pool.page_bytes - pool.address)
            return words

        return self.table(("places", pool), 2, content)

    def trail(self, pool: Pool) -> Rows:
        """For each row, a Hop."""

        def content(batch: Batch) -> list[int]:
            words: list[int] = []
            for position, _, extents in batch.segments:
                pages = [pool.address + page * pool.page_bytes for page in extents[pool.space.name].pages]
                for hop in pairwise([pages[0] if position else 0, *pages[1:]]):
                    words += hop
            return words

        return self.table(("trail", pool), len(Hop._fields), content)

    def attention(self, op: Attend) -> AttentionPlan:
        """The tasks of all layers that see the same keys as this one."""
        key = op.space, op.causal, op.window, op.picked
        if key not in self._plans:
            planner = _Planner(op, self._arena, self.most_picks if op.picked else self.most_rows)
            self.writers.append(planner.write)
            self._plans[key] = planner.plan
        return self._plans[key]


def _picked_segments(batch: Batch) -> Sequence[Segment]:
    """The picked rows, as a batch of their own."""
    starts = list(accumulate((segment.rows for segment in batch.segments), initial=0))
    runs: list[Segment] = []
    for before, pick in pairwise([-1, *batch.picks]):
        index = bisect(starts, pick) - 1
        position, _, extents = batch.segments[index]
        if pick == before + 1 and pick > starts[index]:
            runs[-1] = runs[-1]._replace(rows=runs[-1].rows + 1)
        else:
            runs.append(Segment(position + pick - starts[index], 1, extents))
    return runs


class _Planner:
    def __init__(self, op: Attend, arena: Arena, most_rows: int) -> None:
        self._name, self._causal, self._window, self._picked = op.space.name, op.causal, op.window, op.picked
        self._items = arena.array(1 + (most_rows + SPARE_SLOTS) * len(Item._fields), np.int64)
        self._slots = arena.array(most_rows * 3, np.int64)
        self._pages = np.zeros(0, np.int64)
        self._pages_address = 0
        self.plan = AttentionPlan(
            address(self._items), address(self._items) + WORD, Rows(address(self._slots), 3 * WORD)
        )

    def write(self, batch: Batch) -> None:
        segments = _picked_segments(batch) if self._picked else batch.segments
        pages: list[int] = []
        for segment in segments:
            pages += segment.extents[self._name].pages
        if len(pages) + SPAN_PAGES > len(self._pages):  # Prefetching looks up to a span past a table's end.
            self._pages = np.zeros(2 * len(pages) + SPAN_PAGES, np.int64)
            self._pages_address = address(self._pages)
        self._pages[: len(pages)] = pages
        items = [0]
        slots: list[int] = []
        table, row, slot = self._pages_address, 0, 0
        for position, all_rows, extents in segments:
            extent = extents[self._name]
            for start in range(0, all_rows, ITEM_ROWS):
                rows = min(ITEM_ROWS, all_rows - start)
                end = position + start + 1 if self._causal else extent.length
                first_span = max(0, end - self._window) // SPAN if self._window else 0
                end_span = -(-(end + rows - 1 if self._causal else end) // SPAN)
                split = all_rows <= ITEM_ROWS and slot + (end_span - first_span) * rows <= row + SPARE_SLOTS
                first_slot, step = slot, 1 if split else end_span - first_span
                for span in range(first_span, end_span, step):
                    items += row, rows, end, table, span, span + step, slot  # An Item.
                    slot += rows
                for at in range(first_slot, first_slot + rows):
                    slots += at, rows, slot
                row += rows
            table += len(extent.pages) * WORD
        items[0] = len(items) // len(Item._fields)
        self._items[: len(items)] = items
        self._slots[: len(slots)] = slots
