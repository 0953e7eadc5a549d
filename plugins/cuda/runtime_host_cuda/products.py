"""Launches products with weights, dense and routed."""

from collections.abc import Sequence
from typing import Any

import torch

from runtime_host.spec import Experts, Gated, Linear, Op, Route

from .context import Context, Value, domain
from .kernels.experts import COLUMNS, ROWS, choose, combine, enqueue, route
from .kernels.linear import SPLIT_ROWS, multiply, multiply_routed
from .matrices import Matrix, operand_type, split_of
from .steps import Buffer, Shape, cdiv


def add_linears(context: Context, op: Linear, others: Sequence[Linear], x: Buffer) -> None:
    """A product, and as many `others` of the same rows as can be one with it. They keep the company that they have."""
    ops = {each.weight: each for each in (*others, op)}
    held = context.shop.matrices.get(op.weight)
    if held and held.experts == 1 and ops.keys() >= set(held.weights):
        matrix = context.matrix(held.weights, held.paired)
    else:
        kind = op.weight.format, split_of(op.weight)
        new = (w for w in ops if w is op.weight or (w not in context.shop.matrices and (w.format, split_of(w)) == kind))
        matrix = context.matrix(sorted(new, key=lambda weight: -weight.shape[0]))  # So that each starts aligned.
    splits, start = cdiv(matrix.padded, matrix.split), 0
    out = Buffer(max(context.most[domain(op)], splits * SPLIT_ROWS.value * (splits > 1)) * matrix.outputs)
    _multiply(context, domain(op), matrix, x, out, matrix.outputs, None)
    for weight in matrix.weights:
        context.values[ops[weight]] = Value(out, matrix.outputs, start, splits, 1 + matrix.paired)
        start += 1 if matrix.paired else weight.shape[0]


def add_gated(context: Context, op: Gated, halves: Sequence[Linear], x: Buffer, gate: Any) -> None:
    matrix = context.matrix([half.weight for half in halves], paired=True)
    _multiply(context, domain(op), matrix, x, context.result(op, context.narrowest(op)), op.width, gate)


def _multiply(context: Context, table: str, matrix: Matrix, x: Buffer, out: Buffer, width: int, gate: Any) -> None:
    splits = cdiv(matrix.padded, matrix.split)

    def tuned(shape: Shape) -> dict[str, int]:
        return {**matrix.tile(shape[table]), "APART": splits > 1 and shape[table] <= SPLIT_ROWS.value}

    def grid(shape: Shape) -> tuple[int, ...]:
        tile = tuned(shape)
        return cdiv(shape[table], tile["ROWS"]), cdiv(matrix.outputs, tile["OUTPUTS"]), splits if tile["APART"] else 1

    context.steps.launch(
        multiply, grid, context.feed[table], x, matrix.codes, matrix.scales, out,
        tuned=tuned, **matrix.settings, WIDTH=width, GATE=gate, SPLIT=matrix.split,
    )  # fmt: skip


def add_route(context: Context, op: Route, logits: Buffer) -> None:
    _by_rows(
        context, op, route, 1, logits, context.result(op), EXPERTS=op.width, COUNT=op.count, NORMALISE=op.normalise
    )


def add_experts(context: Context, op: Experts, x: Buffer, shares: Buffer, gate: Any) -> None:
    """Each expert's weights are read once, for all the rows that chose it."""
    table, experts, count = domain(op), op.shares.width, op.count
    longest = context.most[table]
    chosen, weights = context.buffer(op, torch.int32, count), context.buffer(op, width=count)
    loads, queues = Buffer(experts, torch.int32), Buffer(experts * longest, torch.int32)
    hidden, results = (
        context.buffer(op, operand_type(op.down), count * op.inner),
        context.buffer(op, width=count * op.width),
    )
    _by_rows(context, op, choose, 1, shares, chosen, weights, EXPERTS=experts, COUNT=count)
    context.steps.launch(
        enqueue, lambda shape: (shape[table] and experts,), context.feed[table], chosen, loads, queues,
        COUNT=count, QUEUE=longest,
    )  # fmt: skip

    def routed(matrix: Matrix, x: Buffer, out: Buffer, **settings: object) -> None:
        def tuned(shape: Shape) -> dict[str, int]:
            return matrix.tile(min(cdiv(shape[table] * count, experts), 64))

        def grid(shape: Shape) -> tuple[int, ...]:
            choices, tile = shape[table] * count, tuned(shape)
            return min(choices, experts + choices // tile["ROWS"]), cdiv(matrix.outputs, tile["OUTPUTS"])

        context.steps.launch(
            multiply_routed, grid, loads, queues, x, matrix.codes, matrix.scales, out,
            tuned=tuned, **matrix.settings, HEIGHT=matrix.height, EXPERTS=experts, QUEUE=longest, **settings,
        )  # fmt: skip

    routed(context.matrix([op.gate, op.up], True, experts), x, hidden, WIDTH=op.inner, GATE=gate, SHARING=count)
    routed(context.matrix([op.down], False, experts), hidden, results, WIDTH=op.width, GATE=None, SHARING=1)
    tiles = cdiv(op.width, COLUMNS.value)
    _by_rows(context, op, combine, tiles, chosen, weights, results, context.result(op), WIDTH=op.width, COUNT=count)


def _by_rows(context: Context, op: Op, kernel: Any, tiles: int, *arguments: Buffer, **settings: Any) -> None:
    table = domain(op)
    context.steps.launch(
        kernel, lambda shape: (cdiv(shape[table], ROWS.value), tiles), context.feed[table], *arguments, **settings
    )
