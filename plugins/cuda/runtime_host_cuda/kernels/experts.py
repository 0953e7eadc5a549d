"""Sends rows to experts, and gathers what comes back. Row r's choices are numbered from r * COUNT, by expert."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

ROWS = constexpr(4)
CHOICES = constexpr(1024)
"""How many an expert looks through at a time."""
COLUMNS = constexpr(256)


@triton.jit
def _tile(rows: tensor, WIDTH: constexpr) -> tuple[tensor, tensor, tensor]:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tl.arange(0, triton.next_power_of_2(WIDTH))[None, :], row < tl.load(rows)


@triton.jit
def route(
    rows: tensor, logits: tensor, out: tensor, EXPERTS: constexpr, COUNT: constexpr, NORMALISE: constexpr
) -> None:
    row, expert, live = _tile(rows, EXPERTS)
    real = expert < EXPERTS
    x = tl.where(real, tl.load(logits + row * EXPERTS + expert, live & real, 0.0), float("-inf"))
    odds = tl.exp(x - tl.max(x, 1, keep_dims=True))
    left = tl.broadcast_to(real, x.shape)
    for _ in range(COUNT):
        best = tl.max(tl.where(left, x, float("-inf")), 1, keep_dims=True)
        left &= expert != tl.min(tl.where(left & (x == best), expert, EXPERTS), 1, keep_dims=True)
    kept = odds * tl.where(left, 0.0, 1.0)  # A product, so that a NaN reaches the sum.
    total = tl.sum(kept if NORMALISE else odds, 1, keep_dims=True)
    tl.store(out + row * EXPERTS + expert, tl.div_rn(kept, total), live & real)


@triton.jit
def choose(rows: tensor, shares: tensor, chosen: tensor, weights: tensor, EXPERTS: constexpr, COUNT: constexpr) -> None:
    """Each choice's expert, or -1, and its share. A row that holds a NaN has no experts, and NaN for its shares."""
    row, expert, live = _tile(rows, EXPERTS)
    share = tl.load(shares + row * EXPERTS + expert, live & (expert < EXPERTS), 0.0)
    fault = tl.sum(tl.where(share == share, 0.0, share), 1, keep_dims=True)
    wanted = (share != 0) & (fault == 0)
    rank = tl.cumsum(wanted.to(tl.int32), 1)
    for index in range(COUNT):
        this = wanted & (rank == index + 1)
        tl.store(chosen + row * COUNT + index, tl.max(tl.where(this, expert, -1), 1, keep_dims=True), live)
        tl.store(weights + row * COUNT + index, tl.sum(tl.where(this, share, 0.0), 1, keep_dims=True) + fault, live)


@triton.jit
def enqueue(rows: tensor, chosen: tensor, loads: tensor, queues: tensor, COUNT: constexpr, QUEUE: constexpr) -> None:
    """One program for each expert lists the choices of it."""
    expert, choices = tl.program_id(0), tl.load(rows) * COUNT
    load = 0
    for start in range(0, choices, CHOICES):
        choice = start + tl.arange(0, CHOICES)
        mine = (tl.load(chosen + choice, choice < choices, -1) == expert).to(tl.int32)
        tl.store(queues + expert * QUEUE + load + tl.cumsum(mine, 0) - 1, choice, mine == 1)
        load += tl.sum(mine, 0)
    tl.store(loads + expert, load)


@triton.jit
def combine(
    rows: tensor, chosen: tensor, weights: tensor, results: tensor, out: tensor, WIDTH: constexpr, COUNT: constexpr
) -> None:
    row, column, live = _tile(rows, COLUMNS)
    column += tl.program_id(1) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(COUNT):
        choice = row * COUNT + index
        ran = tl.load(chosen + choice, live, -1) >= 0
        result = tl.load(results + choice * WIDTH + column, ran & (column < WIDTH), 0.0)
        total += result * tl.load(weights + choice, live, 0.0)
    tl.store(out + row * WIDTH + column, total, live & (column < WIDTH))
