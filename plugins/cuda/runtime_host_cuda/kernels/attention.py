"""Paged attention, with one kernel and one shape of tile for prefill and decode.

Keys are cut into spans by absolute position. Each span's softmax starts afresh, and spans are folded together in order:
by the program that ran them all, or by `merge` where each had a program of its own. A key that a row does not see adds
exact zeros to it, so a row does not depend on the others in its tile.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .rows import BLOCK, PAGE, table

SPAN = constexpr(256)
NOTHING = constexpr(-1e30)
"""The peak of no scores. It is finite so that folding two empty spans gives no NaN."""


@triton.jit
def _fold(
    peak: tensor, mass: tensor, mixed: tensor, next_peak: tensor, next_mass: tensor, next_mixed: tensor
) -> tuple[tensor, tensor, tensor]:
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - top), tl.exp2(next_peak - top)
    return top, mass * old + next_mass * new, mixed * old[:, None] + next_mixed * new[:, None]


@triton.jit
def _empty(HEADS: constexpr, COLUMNS: constexpr) -> tuple[tensor, tensor, tensor]:
    peak = tl.full((HEADS,), NOTHING, tl.float32)
    return peak, tl.zeros((HEADS,), tl.float32), tl.zeros((HEADS, COLUMNS), tl.float32)


@triton.jit
def _finish(out: tensor, head: tensor, live: tensor, mass: tensor, mixed: tensor, SIZE: constexpr) -> None:
    column = tl.arange(0, mixed.shape[1])[None, :]
    result = (mixed * tl.div_rn(1.0, mass)[:, None]).to(out.dtype.element_ty)
    tl.store(out + head[:, None] * SIZE + column, result, live[:, None] & (column < SIZE))


@triton.jit
def _stored(codes: tensor, scales: tensor, slot: tensor, live: tensor, SIZE: constexpr, COLUMNS: constexpr) -> tensor:
    """One head's keys or values, as (slots, columns)."""
    column = tl.arange(0, COLUMNS)[None, :]
    mask = live[:, None] if COLUMNS == SIZE else live[:, None] & (column < SIZE)
    x = tl.load(codes + slot[:, None] * SIZE + column, mask, 0)
    if scales is not None:
        block = tl.arange(0, COLUMNS // BLOCK)[None, :]
        scale = tl.load(scales + slot[:, None] * (SIZE // BLOCK) + block, live[:, None] & (block < SIZE // BLOCK), 0.0)
        spread = tl.broadcast_to(scale[:, :, None], (slot.shape[0], COLUMNS // BLOCK, BLOCK))
        x = x.to(tl.float16) * tl.reshape(spread, x.shape)
    return x


@triton.jit
def attend(
    tasks: tensor, pages: tensor, queries: tensor, codes: tensor, scales: tensor, out: tensor, parts: tensor,
    odds: tensor, SCALE: constexpr, CAUSAL: constexpr, WINDOW: constexpr, HEADS: constexpr, GROUP: constexpr,
    SIZE: constexpr, PAGE_SLOTS: constexpr, TILE: constexpr, KEYS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """The grid is (tasks, stored heads). A tile holds the GROUP query heads of each of a task's rows.

    A task is a few rows of one segment, and the keys from `start` to `end`. It writes the result, unless it has a
    `part` to leave for `merge`. SCALE includes log2(e).
    """
    count, task = table(tasks)
    if tl.program_id(0) >= count:
        return
    task += tl.program_id(0) * 7
    first_row, rows, position = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    start, end, part = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    pages = table(pages)[1] + tl.load(task + 6)
    row, column = tl.arange(0, TILE) // GROUP, tl.arange(0, COLUMNS)[None, :]
    live, head = row < rows, tl.program_id(1) * GROUP + tl.arange(0, TILE) % GROUP
    own, mask = (first_row + row).to(tl.int64) * (HEADS * GROUP) + head, live[:, None] & (column < SIZE)
    query = tl.load(queries + own[:, None] * SIZE + column, mask, 0.0)
    peak, mass, mixed = _empty(TILE, COLUMNS)
    for span in range(start // SPAN * SPAN, end, SPAN):
        span_peak, span_mass, span_mixed = _empty(TILE, COLUMNS)
        for block in range(tl.maximum(span, start // KEYS * KEYS), tl.minimum(span + SPAN, end), KEYS):
            key = block + tl.arange(0, KEYS)
            held = (key >= start) & (key < end)
            page = tl.load(pages + key // PAGE, held, 0).to(tl.int64)
            slot = page * PAGE_SLOTS + tl.program_id(1) * PAGE + key % PAGE
            scores = tl.dot(query, tl.trans(_stored(codes, scales, slot, held, SIZE, COLUMNS)), input_precision="ieee")
            seen, age = held[None, :], (position + row)[:, None] - key[None, :]
            if CAUSAL:
                seen = seen & (age >= 0)
            if WINDOW is not None:
                seen = seen & (age < WINDOW)
            scores = tl.where(seen, scores * SCALE, float("-inf"))
            top = tl.maximum(span_peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - top[:, None]), tl.exp2(span_peak - top)
            span_peak, span_mass = top, span_mass * fade + tl.sum(weights, 1)
            values = _stored(codes, scales, slot + HEADS * PAGE, held, SIZE, COLUMNS)
            span_mixed = tl.dot(weights.to(values.dtype), values, span_mixed * fade[:, None], input_precision="ieee")
        peak, mass, mixed = _fold(peak, mass, mixed, span_peak, span_mass, span_mixed)
    if part < 0:
        _finish(out, own, live, mass, mixed, SIZE)
    else:
        at = (part + row) * (HEADS * GROUP) + head
        tl.store(odds + 2 * at, peak, live)
        tl.store(odds + 2 * at + 1, mass, live)
        tl.store(parts + at[:, None] * SIZE + column, mixed, mask)


@triton.jit
def merge(
    tasks: tensor, parts: tensor, odds: tensor, out: tensor, HEADS: constexpr, SIZE: constexpr, TILE: constexpr,
    COLUMNS: constexpr,
) -> None:  # fmt: skip
    """The grid is (tasks, tiles of query heads). A task is a row, and the range of the parts that were left for it."""
    count, task = table(tasks)
    if tl.program_id(0) >= count:
        return
    task += tl.program_id(0) * 4
    head, column = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, COLUMNS)[None, :]
    live = head < HEADS
    peak, mass, mixed = _empty(TILE, COLUMNS)
    for part in tl.range(tl.load(task + 1), tl.load(task + 2), tl.load(task + 3), loop_unroll_factor=4):
        at = part * HEADS + head
        span_peak, span_mass = tl.load(odds + 2 * at, live, 0.0), tl.load(odds + 2 * at + 1, live, 1.0)
        span_mixed = tl.load(parts + at[:, None] * SIZE + column, live[:, None] & (column < SIZE), 0.0)
        peak, mass, mixed = _fold(peak, mass, mixed, span_peak, span_mass, span_mixed)
    _finish(out, tl.load(task).to(tl.int64) * HEADS + head, live, mass, mixed, SIZE)
