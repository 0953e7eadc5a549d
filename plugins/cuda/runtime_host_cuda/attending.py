"""Cuts a batch's attention into tasks, and launches them."""

import math
from dataclasses import dataclass

import torch

from runtime_host.spec import PAGE_TOKENS, Attend, Batch, pages_for

from .context import Context, query_type
from .feed import Tables, ints
from .kernels.attention import SPAN, attend, merge
from .steps import Buffer, cdiv, ceil_power

PARTS = 4096
"""Room for this many spans of rows to wait for `merge`. A tile that finds none runs all its spans itself."""


@dataclass(frozen=True)
class Tasks:
    """Layers that are alike share theirs."""

    space: str
    causal: bool
    window: int | None
    tile_rows: int
    programs: int
    """How many tasks fill the GPU. A tile with more than its share of the keys gives each span a task."""

    def name(self, table: str) -> str:
        return f"{table} of {self}"

    def __call__(self, batch: Batch) -> Tables:
        tiles, first_row, span = [], 0, SPAN.value
        pages: list[int] = []
        for position, count, extents in batch.segments:
            extent = extents[self.space]
            for row in range(0, count, self.tile_rows):
                rows, at = min(self.tile_rows, count - row), position + row
                start = max(at + 1 - self.window, 0) if self.window else 0
                tiles.append(
                    (first_row + row, rows, at, start, at + rows if self.causal else extent.length, len(pages))
                )
            pages += extent.pages[: pages_for(extent.length)]
            first_row += count
        share = max(sum(end - start for *_, start, end, _ in tiles) // self.programs, span)
        tasks, merges, used = [], [], 0
        for row, rows, at, start, end, table in reversed(tiles):  # A prompt's longest tiles start first.
            spans = range(start - start % span, end, span)
            if end - start <= share or used + len(spans) * rows > PARTS:
                tasks.append((row, rows, at, start, end, -1, table))
                continue
            merges += [(row + n, used + n, used + len(spans) * rows, rows) for n in range(rows)]
            for first in spans:
                tasks.append((row, rows, at, max(start, first), min(end, first + span), used, table))
                used += rows
        return {self.name("tasks"): ints(tasks), self.name("merges"): ints(merges), self.name("pages"): ints(pages)}


def add_attention(context: Context, op: Attend, queries: Buffer) -> None:
    space, gpu, feed = op.space, context.shop.gpu, context.feed
    size, heads = space.head_size, op.width // space.head_size
    group, columns = heads // space.heads, max(ceil_power(size), 16)
    # Two tiles of sums must fit in registers, and float32 products keep their operands there too.
    tile, keys = (16, 16) if query_type(space) == torch.float32 else (64, 64) if columns <= 128 else (16, 32)
    tile = max(tile, ceil_power(group))
    tasks = Tasks(space.name, op.causal, op.window, tile // group, cdiv(2 * gpu.processors, space.heads))
    feed.sources[tasks] = tasks
    work, merges = tasks.name("tasks"), tasks.name("merges")
    parts, odds, out = Buffer(PARTS * op.width), Buffer(PARTS * heads * 2), context.result(op, context.narrowest(op))
    context.steps.launch(
        attend, lambda shape: (shape[work], space.heads),
        feed[work], feed.data(tasks.name("pages")), queries, *context.shop.pool(space).layer(op.layer),
        out, parts, odds,
        SCALE=op.scale * math.log2(math.e), CAUSAL=op.causal, WINDOW=op.window, HEADS=space.heads, GROUP=group,
        SIZE=size, PAGE_SLOTS=space.layers * 2 * space.heads * PAGE_TOKENS, TILE=tile, KEYS=keys, COLUMNS=columns,
        num_warps=4 if columns <= 256 else 8, num_stages=3 if gpu.shared_bytes > 128 << 10 else 2,
    )  # fmt: skip
    merged = max(512 // columns, 1)
    context.steps.launch(
        merge, lambda shape: (shape[merges], cdiv(heads, merged)), feed[merges], parts, odds, out,
        HEADS=heads, SIZE=size, TILE=merged, COLUMNS=columns,
    )  # fmt: skip
