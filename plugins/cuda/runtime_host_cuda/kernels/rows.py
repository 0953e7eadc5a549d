"""What the generated row kernels call, and the reduction that they leave out."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from runtime_host import spec

BLOCK = constexpr(spec.BLOCK)
PAGE = constexpr(spec.PAGE_TOKENS)


@triton.jit
def table(entry: tensor) -> tuple[tensor, tensor]:
    """One of the feed's tables: how many records it has, and where they begin."""
    return tl.load(entry), entry + tl.load(entry + 1)


@triton.jit
def sum_by_pairs(x: tensor, LEVELS: constexpr) -> tensor:
    """Of each row. The order of `tl.sum` follows the layout, which differs with what else is fused into a kernel."""
    for _ in tl.static_range(LEVELS):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def keep(
    x: tensor, codes: tensor, scales: tensor, page: tensor, slot: tensor, live: tensor, PAGE_SLOTS: constexpr,
    SIZE: constexpr,
) -> None:  # fmt: skip
    """Write each row of `x`, which is one head of keys or values, to its slot of its page."""
    within = tl.arange(0, x.shape[1])[None, :]
    slot = page.to(tl.int64) * PAGE_SLOTS + slot
    if scales is not None:
        blocks = tl.reshape(x, (x.shape[0], x.shape[1] // BLOCK, BLOCK))
        # The sum makes the scale of a block that holds a NaN a NaN too.
        scale = tl.div_rn(tl.max(tl.abs(blocks), 2) + tl.sum(blocks * 0.0, 2), 127.0)
        block = tl.arange(0, x.shape[1] // BLOCK)[None, :]
        tl.store(scales + slot * (SIZE // BLOCK) + block, scale, live & (block < SIZE // BLOCK))
        x = tl.reshape(blocks * tl.where(scale > 0, tl.div_rn(1.0, scale), 0.0)[:, :, None], x.shape)
        whole = tl.floor(tl.abs(x))
        whole += tl.where(tl.abs(x) - whole >= 0.5, 1.0, 0.0)
        x = tl.where(x < 0, -whole, whole)
    tl.store(codes + slot * SIZE + within, x.to(codes.dtype.element_ty), live & (within < SIZE))


@triton.jit
def reduce(
    rows: tensor, x: tensor, out: tensor, ADD: constexpr, WIDTH: constexpr, SIZE: constexpr, RUNS: constexpr,
    COLUMNS: constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    live = run // WIDTH < tl.load(rows)
    neutral: constexpr = 0.0 if ADD else float("-inf")
    total = tl.full((RUNS, COLUMNS), neutral, tl.float32)
    for start in range(0, SIZE, COLUMNS):
        within = start + tl.arange(0, COLUMNS)[None, :]
        part = tl.load(x + run[:, None] * SIZE + within, live[:, None] & (within < SIZE), neutral)
        total = total + part if ADD else tl.maximum(total, part, tl.PropagateNan.ALL)
    result = tl.sum(total, 1) if ADD else tl.max(total, 1) + tl.sum(tl.where(total == total, 0.0, total), 1)
    tl.store(out + run, result, live)
