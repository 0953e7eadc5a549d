"""Ops that carry state along a sequence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from runtime_host.spec import GatedDelta, RecurrentSpace, Segment

from .pools import Pool

Advance = Callable[[mx.array, Sequence[mx.array]], tuple[mx.array, mx.array]]
"""From states of shape (sequences, width) and inputs of shape (sequences, rows, columns), to outputs and states."""


class Run(NamedTuple):
    """Rows of several sequences, as many of each, after which their states are written."""

    rows: mx.array
    before: mx.array
    fresh: mx.array | None
    """Which of them start from zeros."""
    after: mx.array


class Course(NamedTuple):
    runs: Sequence[Run]
    order: mx.array
    """Puts the runs' rows back as the batch has them."""


def plan_runs(segments: Sequence[Segment], space: RecurrentSpace, pool: Pool) -> Course:
    """Cut each segment wherever a state is left behind. All the first pieces run, then the second, and so on."""
    alike: dict[tuple[int, int], list[tuple[int, int, bool, int]]] = {}
    row = 0
    for segment in segments:
        pages = segment.extents[space.name].pages
        pool.reach(max(pages))
        ends = [end for end in range(1, segment.rows + 1) if end == segment.rows or pages[end] != pages[end + 1]]
        for turn, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            piece = row + start, pages[start], segment.position + start == 0, pages[end]
            alike.setdefault((turn, end - start), []).append(piece)
        row += segment.rows
    runs, order = [], []
    for (_, count), pieces in sorted(alike.items()):
        starts, before, fresh, after = map(list, zip(*pieces, strict=True))
        order.append(rows := np.add.outer(starts, range(count)))
        runs.append(
            Run(mx.array(rows), mx.array(before), mx.array(fresh)[:, None] if any(fresh) else None, mx.array(after))
        )
    return Course(runs, mx.array(np.concatenate(order, axis=None).argsort()))


def recur(advance: Advance, states: mx.array, course: Course, inputs: Sequence[mx.array]) -> mx.array:
    results = []
    for rows, before, fresh, after in course.runs:
        state = states[0, before] if fresh is None else mx.where(fresh, 0, states[0, before])
        out, states[0, after] = advance(state, [x[rows] for x in inputs])
        results.append(out.flatten(0, 1))
    return mx.concatenate(results)[course.order]


def convolve(weight: mx.array, state: mx.array, inputs: Sequence[mx.array]) -> tuple[mx.array, mx.array]:
    width, taps = weight.shape
    window = mx.concatenate([state.reshape(-1, width, taps - 1).swapaxes(1, 2), inputs[0]], axis=1)
    return mx.conv1d(window, weight[..., None], groups=width), window[:, 1 - taps :].swapaxes(1, 2).flatten(1)


def gated_delta(op: GatedDelta, state: mx.array, inputs: Sequence[mx.array]) -> tuple[mx.array, mx.array]:
    queries, keys, values, log_decay, rate = inputs
    queries, keys = (mx.unflatten(x, 2, (-1, op.key_size)) for x in (queries, keys))
    values, state = (
        mx.unflatten(values, 2, (op.rate.width, -1)),
        mx.unflatten(state, 1, (op.rate.width, -1, op.key_size)),
    )
    out, state = mx.fast.gated_delta_update(queries, keys, values, mx.exp(log_decay), rate, state)
    return out.flatten(2), state.flatten(1)
