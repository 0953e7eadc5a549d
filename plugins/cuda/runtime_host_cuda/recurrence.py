"""Launches the ops that have a recurrent state."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from runtime_host.spec import Batch, CausalConv, GatedDelta, Scan

from .context import Context
from .feed import Tables, ints
from .kernels.recurrent import COLUMNS, ROWS, convolve, gated_delta, remember
from .steps import Buffer, Place, Shape, Step, cdiv, ceil_power


def _tables(space: str, batch: Batch) -> Tables:
    runs, first = [], 0
    stops: list[tuple[int, int]] = []
    origins: list[tuple[int, int]] = []
    for position, rows, extents in batch.segments:
        pages, before = extents[space].pages, len(stops)
        origin = pages[0] if position else -1
        stops += [(first + n, pages[n]) for n in range(1, rows + 1) if n == rows or pages[n] != pages[n + 1]]
        runs.append((first, origin, before, len(stops)))
        origins += [(n, origin) for n in range(rows)]
        first += rows
    return {f"runs of {space}": ints(runs), f"stops of {space}": ints(stops), f"origins of {space}": ints(origins)}


def _state(context: Context, op: CausalConv | GatedDelta) -> tuple[str, tuple[Place, Place], Place, int]:
    """The name of the op's table of runs, its entry and that of the stops, its state, and the size of a page."""
    feed, space = context.feed, op.space
    feed.sources["runs", space.name] = partial(_tables, space.name)
    runs, states = f"runs of {space.name}", context.shop.pool(space).layer(op.layer)[0]
    return runs, (feed[runs], feed.data(f"stops of {space.name}")), states, space.layers * space.width


def add_convolution(context: Context, op: CausalConv, x: Buffer) -> None:
    runs, tables, states, page = _state(context, op)
    origins, tiles, taps = f"origins of {op.space.name}", cdiv(op.width, COLUMNS.value), op.weight.shape[1]
    context.steps.launch(
        convolve, lambda shape: (cdiv(shape[origins], ROWS.value), tiles),
        context.feed[origins], x, context.shop.constant(op.weight.floats()), states, context.result(op),
        WIDTH=op.width, TAPS=taps, PAGE=page,
    )  # fmt: skip
    context.steps.launch(
        remember, lambda shape: (shape[runs], tiles), *tables, x, states, WIDTH=op.width, KEPT=taps - 1, PAGE=page
    )


def add_gated_delta(context: Context, op: GatedDelta, operands: Sequence[Buffer]) -> None:
    runs, tables, states, page = _state(context, op)
    heads, size = op.rate.width, op.width // op.rate.width
    tile = min(ceil_power(size), max(2048 // ceil_power(op.key_size), 1))
    context.steps.launch(
        gated_delta, lambda shape: (shape[runs], heads, cdiv(size, tile)),
        *tables, *operands, states, context.result(op),
        HEADS=heads, KEY_HEADS=op.keys.width // op.key_size, KEY_SIZE=op.key_size, VALUE_SIZE=size,
        PAGE=page, TILE=tile,
    )  # fmt: skip


def add_scan(
    context: Context, op: Scan, operands: Sequence[Buffer], body: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
) -> None:
    """The slow way, for a recurrence with no kernel: the host steps through the rows, so it cannot be captured."""
    feed, states, out = context.feed, context.shop.pool(op.space).layer(op.layer)[0], context.result(op)
    widths = [x.width for x in op.rows]

    def run(shape: Shape) -> None:
        segments, first = [], 0
        for position, rows, extents in feed.batch.segments:
            segments.append((first, position, rows, extents[op.space.name].pages))
            first += rows
        for n in range(max((rows for _, _, rows, _ in segments), default=0)):
            going = [
                (first + n, position + n, *pages[n : n + 2]) for first, position, rows, pages in segments if n < rows
            ]
            row, positions, before, after = map(list, zip(*going, strict=True))
            state = states.tensor[before]
            state[[index for index, at in enumerate(positions) if not at]] = 0
            inputs = {str(index): x.tensor.view(-1, widths[index])[row] for index, x in enumerate(operands)}
            outputs = body({"state": state, **inputs})
            states.tensor[after], out.tensor.view(-1, op.width)[row] = outputs["state"], outputs["out"]

    context.steps.add(Step([*operands, out], run))
