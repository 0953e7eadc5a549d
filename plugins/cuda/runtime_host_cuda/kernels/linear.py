"""Products with weights.

The weights are the left operand, so the rows fill the one side of a tensor core's tile that may be small, and every
batch uses the same kind of instruction. A sum's inputs are cut into splits by the matrix's shape alone. Few rows give
each split a program, and the reader adds the parts; many rows have one program add the same parts in the same order.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .rows import BLOCK

PANEL = constexpr(64)
"""A matrix is laid out as [panel of outputs, step of inputs, output, input], so a program reads one straight run."""
STEP = constexpr(64)
"""The inputs in a step of floats. A quantised step is one block."""
TURN = constexpr(128)
"""Inputs are padded to a multiple of this, which is also how many a turn of the quantised loop takes."""
SPLIT_ROWS = constexpr(256)
"""Up to this many rows, the splits run side by side."""


@triton.jit
def place(output: tensor, step: tensor, STEPS: constexpr) -> tensor:
    """Where one output's part of a step lies, counted in such parts."""
    return (output.to(tl.int64) // PANEL * STEPS + step) * PANEL + output % PANEL


@triton.jit
def element(
    codes: tensor, scales: tensor, output: tensor, column: tensor, mask: tensor, FORMAT: constexpr, PADDED: constexpr
) -> tensor:
    """Single weights, as float32."""
    if scales is None:
        at = place(output, column // STEP, PADDED // STEP)
        weight = tl.load(codes + at * STEP + column % STEP, mask, 0.0).to(tl.float32)
    else:
        at = place(output, column // BLOCK, PADDED // BLOCK)
        if FORMAT == "q8_0":
            code = tl.load(codes + at * BLOCK + column % BLOCK, mask, 0).to(tl.int32)
        else:
            pair = tl.load(codes + at * 16 + column % 16, mask, 0).to(tl.int32)
            code = (pair >> (column & 16) // 4 & 15) - 8
        weight = code.to(tl.float32) * tl.load(scales + at, mask, 0.0).to(tl.float32)
    return weight


@triton.jit
def _inputs(x: tensor, live: tensor, start: tensor, COUNT: constexpr, INPUTS: constexpr) -> tensor:
    """Some columns of the rows that `x` points to, as (columns, rows)."""
    column = start + tl.arange(0, COUNT)[:, None]
    mask = live[None, :] if INPUTS // TURN * TURN == INPUTS else live[None, :] & (column < INPUTS)
    return tl.load(x[None, :] + column, mask, 0.0)


@triton.jit
def _split(
    x: tensor, live: tensor, codes: tensor, scales: tensor, output: tensor, start: tensor, end: tensor,
    FORMAT: constexpr, INPUTS: constexpr, PADDED: constexpr,
) -> tensor:  # fmt: skip
    """The sums over the inputs from `start` to `end`, as (outputs, rows).

    Quantised codes are whole numbers that bfloat16 holds exactly, and their scales are applied in float32.
    """
    total = tl.zeros((output.shape[0], x.shape[0]), tl.float32)
    if scales is None:
        depth: constexpr = 16 if FORMAT == "f32" else STEP  # Without tensor cores, the operands sit in registers.
        first = codes + place(output, 0, PADDED // STEP)[:, None] * STEP + tl.arange(0, depth)[None, :]
        for turn in range(start // depth, end // depth):
            column = turn * depth
            # A remainder here would hide the alignment from Triton 3.6, which would then not read ahead.
            weights = tl.load(first + (column + column // STEP * (PANEL * STEP - STEP)))
            total = tl.dot(weights, _inputs(x, live, column, depth, INPUTS), total, input_precision="ieee")
    else:
        first = place(output, 0, PADDED // BLOCK)
        for turn in range(start // TURN, end // TURN):
            for index in tl.static_range(TURN // BLOCK):
                block = turn * (TURN // BLOCK) + index
                at = first + block * PANEL
                if FORMAT == "q8_0":
                    weights = tl.load(codes + at[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :])
                    part = tl.dot(weights.to(tl.bfloat16), _inputs(x, live, block * BLOCK, BLOCK, INPUTS))
                else:
                    pairs = tl.load(codes + at[:, None] * 16 + tl.arange(0, 16)[None, :])
                    low, high = ((pairs & 15) - 8).to(tl.bfloat16), ((pairs >> 4 & 15) - 8).to(tl.bfloat16)
                    part = tl.dot(low, _inputs(x, live, block * BLOCK, 16, INPUTS))
                    part = tl.dot(high, _inputs(x, live, block * BLOCK + 16, 16, INPUTS), part)
                scale = tl.load(scales + at).to(tl.float32)
                total = tl.fma(part, tl.broadcast_to(scale[:, None], part.shape), total)
    return total


@triton.jit
def _write(total: tensor, out: tensor, live: tensor, GATE: constexpr, WIDTH: constexpr) -> None:
    """With a GATE, outputs alternate between a gate and what it scales, and each pair makes one column."""
    result = tl.trans(total)
    if GATE is not None:
        gate, up = tl.split(tl.reshape(result, (total.shape[1], total.shape[0] // 2, 2)))
        result = GATE(gate, up)
    column = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out[:, None] + column, result.to(out.dtype.element_ty), live[:, None] & (column < WIDTH))


@triton.jit
def multiply(
    rows: tensor, x: tensor, codes: tensor, scales: tensor, out: tensor, FORMAT: constexpr, INPUTS: constexpr,
    PADDED: constexpr, WIDTH: constexpr, GATE: constexpr, SPLIT: constexpr, APART: constexpr, ROWS: constexpr,
    OUTPUTS: constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of rows, tiles of outputs, splits if they run APART). A split has SPLIT inputs."""
    count = tl.load(rows)
    if tl.program_id(0) * ROWS >= count:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, output = row < count, tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    x += row.to(tl.int64) * INPUTS
    start = tl.program_id(2) * SPLIT
    if APART or SPLIT >= PADDED:
        total = _split(x, live, codes, scales, output, start, tl.minimum(start + SPLIT, PADDED), FORMAT, INPUTS, PADDED)
    else:
        total = tl.zeros((OUTPUTS, ROWS), tl.float32)
        for at in range(start, PADDED, SPLIT):
            total += _split(x, live, codes, scales, output, at, tl.minimum(at + SPLIT, PADDED), FORMAT, INPUTS, PADDED)
    _write(total, out + (tl.program_id(2) * SPLIT_ROWS + row).to(tl.int64) * WIDTH, live, GATE, WIDTH)


@triton.jit
def multiply_routed(
    loads: tensor, queues: tensor, x: tensor, codes: tensor, scales: tensor, out: tensor, FORMAT: constexpr,
    INPUTS: constexpr, PADDED: constexpr, WIDTH: constexpr, GATE: constexpr, HEIGHT: constexpr, EXPERTS: constexpr,
    QUEUE: constexpr, SHARING: constexpr, ROWS: constexpr, OUTPUTS: constexpr,
) -> None:  # fmt: skip
    """Each expert's HEIGHT outputs, for the choices in its queue. SHARING consecutive choices read one row of `x`."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    load = tl.load(loads + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(load, ROWS)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    turn = (tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = turn < tl.load(loads + expert)
    choice = tl.load(queues + expert * QUEUE + turn, live, 0).to(tl.int64)
    output = expert * HEIGHT + tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    total = _split(x + choice // SHARING * INPUTS, live, codes, scales, output, 0, PADDED, FORMAT, INPUTS, PADDED)
    _write(total, out + choice * WIDTH, live, GATE, WIDTH)
