"""Adds each row's own low-rank update to a product, in float32.

The pairs lie end to end, as [rank, input] and [rank, output], and `starts` says where each one's ranks begin. So no
pair is padded to another's rank, and one compiled kernel, with one order of sums, serves any set of pairs.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

ROWS = constexpr(4)
RANKS = constexpr(8)
COLUMNS = constexpr(128)
"""A tile is (ROWS, RANKS, COLUMNS)."""


@triton.jit
def _pairs(rows: tensor, choices: tensor, starts: tensor, pairs: tensor) -> tuple[tensor, ...]:
    """The tile's rows, which of them exist, and the number, start and rank of their pairs. With none, the rank is 0."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    live = row < tl.load(rows)
    choice = tl.load(choices + row, live, -1.0)
    chosen = (choice >= 0) & (choice < pairs)
    number = tl.where(chosen, choice, 0.0).to(tl.int32)
    start = tl.load(starts + number, chosen, 0)
    return row, live, number, start.to(tl.int64), tl.load(starts + number + 1, chosen, 0) - start


@triton.jit(do_not_specialize=["pairs", "stride"])
def project_down(
    rows: tensor, choices: tensor, starts: tensor, pairs: tensor, hidden: tensor, stride: tensor, x: tensor,
    downs: tensor, scales: tensor, INPUTS: constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of rows, tiles of ranks). The rows of `hidden` are `stride` apart."""
    row, _, number, start, ranks = _pairs(rows, choices, starts, pairs)
    if tl.program_id(1) * RANKS >= tl.max(ranks):
        return
    rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :, None]
    total = tl.zeros((ROWS, RANKS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, None, :]
        weights = tl.load(downs + (start + rank) * INPUTS + column, (rank < ranks) & (column < INPUTS), 0.0)
        total += weights * tl.load(x + row * INPUTS + column, (ranks > 0) & (column < INPUTS), 0.0)
    scale = tl.load(scales + number, ranks > 0, 0.0)
    tl.store(hidden + row * stride + rank, tl.sum(total, 2, keep_dims=True) * scale, rank < ranks)


@triton.jit(do_not_specialize=["pairs", "stride"])
def project_up(
    rows: tensor, choices: tensor, starts: tensor, pairs: tensor, hidden: tensor, stride: tensor, product: tensor,
    ups: tensor, out: tensor, WIDTH: constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of rows, tiles of outputs). Past its own rank a row adds zeros, which change no sum."""
    row, live, _, start, ranks = _pairs(rows, choices, starts, pairs)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    total = tl.zeros((ROWS, RANKS, COLUMNS), tl.float32)
    for first in range(0, tl.max(ranks), RANKS):
        rank = first + tl.arange(0, RANKS)[None, :, None]
        weights = tl.load(ups + (start + rank) * WIDTH + column, (rank < ranks) & (column < WIDTH), 0.0)
        total += weights * tl.load(hidden + row * stride + rank, rank < ranks, 0.0)
    at, mask = row * WIDTH + column, live & (column < WIDTH)
    plain = tl.load(product + at, mask, 0.0)
    tl.store(out + at, tl.where(ranks > 0, plain + tl.sum(total, 1, keep_dims=True), plain), mask)
