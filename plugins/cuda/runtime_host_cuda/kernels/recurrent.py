"""Ops with a recurrent state.

A *run* is a segment: its first row, the page that it reads (or -1 for zeros), and the range of its *stops*. A stop is
the row before which the state is written, and the page for it. Between stops, no state goes to memory.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .rows import table

COLUMNS = constexpr(128)
ROWS = constexpr(8)


@triton.jit
def convolve(
    origins: tensor, x: tensor, taps: tensor, states: tensor, out: tensor, WIDTH: constexpr, TAPS: constexpr,
    PAGE: constexpr,
) -> None:  # fmt: skip
    """All rows at once. A row's origin is its index in its segment, and the page that the segment reads."""
    count, origins = table(origins)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    index, page = tl.load(origins + 2 * row, row < count, 0), tl.load(origins + 2 * row + 1, row < count, -1)
    state = states + page.to(tl.int64) * PAGE + column * (TAPS - 1) + index
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        fresh = index + tap >= TAPS - 1
        new = tl.load(x + (row + tap - (TAPS - 1)) * WIDTH + column, mask & fresh, 0.0)
        old = tl.load(state + tap, mask & ~fresh & (page >= 0), 0.0)
        total += tl.where(fresh, new, old) * tl.load(taps + column * TAPS + tap, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, total, mask)


@triton.jit
def remember(
    runs: tensor, stops: tensor, x: tensor, states: tensor, WIDTH: constexpr, KEPT: constexpr, PAGE: constexpr
) -> None:
    """Write the latest KEPT values of each column at every stop, once `convolve` has read the old ones."""
    count, run = table(runs)
    if tl.program_id(0) >= count:
        return
    run, stops = run + tl.program_id(0) * 4, table(stops)[1]
    first, page = tl.load(run), tl.load(run + 1).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    tap = tl.arange(0, triton.next_power_of_2(KEPT))[None, :]
    mask = (column < WIDTH) & (tap < KEPT)
    states += column * KEPT + tap
    old = tl.load(states + page * PAGE, mask & (page >= 0), 0.0)
    tl.debug_barrier()  # A stop may write the page that was just read.
    for stop in range(tl.load(run + 2), tl.load(run + 3)):
        row = tl.load(stops + 2 * stop) - KEPT + tap
        state = tl.load(x + row.to(tl.int64) * WIDTH + column, mask & (row >= first), 0.0)
        for index in tl.static_range(1, KEPT):
            state = tl.where(row - first + KEPT == index, tl.sum(tl.where(tap == index, old, -0.0), 1)[:, None], state)
        tl.store(states + tl.load(stops + 2 * stop + 1).to(tl.int64) * PAGE, state, mask)


@triton.jit
def gated_delta(
    runs: tensor, stops: tensor, queries: tensor, keys: tensor, values: tensor, log_decays: tensor, rates: tensor,
    states: tensor, out: tensor, HEADS: constexpr, KEY_HEADS: constexpr, KEY_SIZE: constexpr, VALUE_SIZE: constexpr,
    PAGE: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    """The grid is (runs, heads, tiles of a head's values). A program keeps its part of the matrix in registers."""
    count, run = table(runs)
    if tl.program_id(0) >= count:
        return
    run, stops, head = run + tl.program_id(0) * 4, table(stops)[1], tl.program_id(1)
    start, page = tl.load(run), tl.load(run + 1).to(tl.int64)
    within, column = tl.program_id(2) * TILE + tl.arange(0, TILE), tl.arange(0, triton.next_power_of_2(KEY_SIZE))
    live, real = within < VALUE_SIZE, column < KEY_SIZE
    own, shared = head * VALUE_SIZE + within, head // (HEADS // KEY_HEADS) * KEY_SIZE + column
    states, mask = states + own[:, None] * KEY_SIZE + column[None, :], live[:, None] & real[None, :]
    state = tl.load(states + page * PAGE, mask & (page >= 0), 0.0)
    tl.debug_barrier()  # A stop may write the page that was just read.
    for stop in range(tl.load(run + 2), tl.load(run + 3)):
        end = tl.load(stops + 2 * stop)
        for row in tl.range(start, end, num_stages=3):
            query = tl.load(queries + row * (KEY_HEADS * KEY_SIZE) + shared, real, 0.0)[None, :]
            key = tl.load(keys + row * (KEY_HEADS * KEY_SIZE) + shared, real, 0.0)[None, :]
            value = tl.load(values + row * (HEADS * VALUE_SIZE) + own, live, 0.0)
            state *= tl.exp(tl.load(log_decays + row * HEADS + head))
            state += ((value - tl.sum(state * key, 1)) * tl.load(rates + row * HEADS + head))[:, None] * key
            tl.store(out + row * (HEADS * VALUE_SIZE) + own, tl.sum(state * query, 1), live)
        tl.store(states + tl.load(stops + 2 * stop + 1).to(tl.int64) * PAGE, state, mask)
        start = end
