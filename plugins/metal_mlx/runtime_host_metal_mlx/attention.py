"""Paged attention through MLX's own kernel, which reads each sequence's keys as one array."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from runtime_host.spec import PAGE_TOKENS, Attend, Ints, KVSpace, Segment, Store

from .pools import Pool, from_parts, to_parts


class Group(NamedTuple):
    """Segments that attend in one call: they have as many rows as each other, and about as many keys."""

    rows: mx.array | None
    """Of the batch, a segment after another. None if the group is the whole batch."""
    members: int
    slots: slice | mx.array
    """Of the pool. A lone sequence whose pages lie in order is read where it is; any other is gathered."""
    mask: mx.array | str | None


class Sight(NamedTuple):
    """What the rows of a step see of one space. It serves all the layers with the same window."""

    groups: Sequence[Group]
    order: mx.array | None
    """Puts the groups' rows back as the batch has them."""


def _slots(segment: Segment, space: KVSpace, start: int, end: int) -> Ints:
    first = start // PAGE_TOKENS
    pages = np.array(segment.extents[space.name].pages[first : -(-end // PAGE_TOKENS)], np.int32)
    slots: Ints = np.add.outer(pages * PAGE_TOKENS, np.arange(PAGE_TOKENS, dtype=np.int32)).ravel()
    return slots[start - first * PAGE_TOKENS : end - first * PAGE_TOKENS]


def written_slots(segments: Sequence[Segment], space: KVSpace, pool: Pool) -> mx.array:
    slots = np.concatenate([_slots(each, space, each.position, each.position + each.rows) for each in segments])
    pool.reach(int(slots.max()) // PAGE_TOKENS)
    return mx.array(slots)


def store(op: Store, pool: Pool, slots: mx.array, keys: mx.array, values: mx.array) -> None:
    heads = (x.reshape(-1, op.space.heads, op.space.head_size).swapaxes(0, 1) for x in (keys, values))
    for array, part in zip(pool.layers[op.layer], (part for x in heads for part in to_parts(x, op.space)), strict=True):
        array[:, slots] = part


def look(segments: Sequence[Segment], op: Attend, pool: Pool) -> Sight:
    alike: dict[tuple[int, int], list[tuple[int, Ints]]] = {}
    for segment, row in zip(segments, accumulate((each.rows for each in segments), initial=0), strict=False):
        start = max(0, segment.position + 1 - op.window) if op.window else 0
        end = segment.position + segment.rows if op.causal else segment.extents[op.space.name].length
        slots = _slots(segment, op.space, start, end)
        pool.reach(int(slots.max()) // PAGE_TOKENS)
        alike.setdefault((segment.rows, max(len(slots), 128).bit_length()), []).append((row, slots))
    rows = [np.add.outer([row for row, _ in members], range(count)).ravel() for (count, _), members in alike.items()]
    groups = [
        _group(op, count, [slots for _, slots in members], mx.array(own) if len(alike) > 1 else None)
        for ((count, _), members), own in zip(alike.items(), rows, strict=True)
    ]
    return Sight(groups, mx.array(np.concatenate(rows).argsort()) if len(alike) > 1 else None)


def _group(op: Attend, count: int, members: Sequence[Ints], rows: mx.array | None) -> Group:
    lengths = np.array([len(slots) for slots in members])
    longest, first = int(lengths.max()), members[0]
    mask: mx.array | str | None = "causal" if op.causal and count > 1 else None
    if lengths.min() < longest or longest > (op.window or longest):
        ends = lengths[:, None] - (np.arange(count)[::-1] if op.causal else 0)
        behind = ends[:, None, :, None] - np.arange(longest)
        mask = mx.array((behind > 0) & (behind <= (op.window or longest)))
    if len(members) == 1 and (np.diff(first) == 1).all():
        return Group(rows, 1, slice(int(first[0]), int(first[0]) + longest), mask)
    # The padding repeats a real slot: a stale one may hold a NaN, which no mask would keep out.
    padded = [np.pad(slots, (0, longest - len(slots)), "edge") for slots in members]
    return Group(rows, len(members), mx.array(np.concatenate(padded)), mask)


def attend(op: Attend, pool: Pool, sight: Sight, queries: mx.array, narrow: bool) -> mx.array:
    """If `narrow`, the queries are rounded to the keys' type. If not, the keys are widened to float32."""
    size, results = op.space.head_size, []
    for rows, members, slots, mask in sight.groups:
        parts = [mx.unflatten(array[:, slots], 1, (members, -1)).swapaxes(0, 1) for array in pool.layers[op.layer]]
        keys, values = from_parts(parts[: len(parts) // 2]), from_parts(parts[len(parts) // 2 :])
        own = (queries if rows is None else queries[rows]).astype(keys.dtype if narrow else mx.float32)
        own = own.reshape(members, -1, op.width // size, size).swapaxes(1, 2)
        mixed = mx.fast.scaled_dot_product_attention(own, keys, values, scale=op.scale, mask=mask)
        results.append(mixed.swapaxes(1, 2).reshape(-1, op.width))
    return results[0] if sight.order is None else mx.concatenate(results)[sight.order]
