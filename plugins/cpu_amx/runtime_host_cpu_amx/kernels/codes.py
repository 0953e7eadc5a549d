"""The arithmetic of a `Codec`, on one run in a vector. It follows the spec step by step, and so gets the same codes."""

import math
from collections.abc import Sequence

import numpy as np

from runtime_host.spec import Codec

from ..jit.code import Code
from ..jit.tables import address_of, constants
from ..jit.values import F16, F32, I1, I8, I16, I32, I64, Value


def rotate(k: Code, codec: Codec, x: Value) -> Value:
    parts = [rotated(k, x, rows) for rows in codec.rotations]
    while len(parts) > 1:
        parts = [
            a.shuffle(range(2 * codec.width // len(parts)), b) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def rotated(k: Code, x: Value, rows: Sequence[Sequence[float]]) -> Value:
    """With the rows in reverse, this turns a run back."""
    lanes, x = np.arange(len(rows[0])), x * constants(k, rows[0])
    for row in rows[1:]:
        for apart in (1 << n for n in range(len(row).bit_length() - 1)):
            x = k.fma(x, constants(k, np.where(lanes & apart, -1.0, 1.0)), x.shuffle((lanes ^ apart).tolist()))
        x = x * constants(k, row)
    return x


def quantise(k: Code, codec: Codec, x: Value) -> tuple[Value, Value]:
    """A run's codes and their scale, which is a NaN if it is too large to store."""
    scale = _norm(k, x) * codec.share
    y = rotate(k, codec, x) / (scale > 0.0).where(scale, 1.0)
    codes, entries = _best_path(k, codec, y) if codec.trellis else _nearest(k, codec, y)
    if codec.fitted:
        scale = scale / _norm(k, entries)
    return codes, (scale <= (65504.0 if codec.scale_format == "f16" else 3.38e38)).where(scale, math.nan)


def scale_bits(codec: Codec, scale: Value) -> Value:
    raw = scale.view(I32)
    if codec.scale_format == "f16":
        return (raw + 0x1000 & -0x2000).view(F32).to(F16).view(I16)
    return (raw + 0x7FFF + (raw >> 16 & 1) >> 16).to(I16)


def _norm(k: Code, x: Value) -> Value:
    return k.overloaded("sqrt", (x * x).sum())


def _nearest(k: Code, codec: Codec, y: Value) -> tuple[Value, Value]:
    codes, entries = k.number(0, y.lanes, I32), k.number(codec.table[0], y.lanes)
    for code, bound in enumerate(codec.bounds.tolist(), 1):
        reached = y >= bound
        codes, entries = reached.where(codes.like(code), codes), reached.where(y.like(codec.table[code]), entries)
    return codes, entries


def _best_path(k: Code, codec: Codec, y: Value) -> tuple[Value, Value]:
    """Viterbi's search, with a lane for each group of indexes that can precede the same ones."""
    table, ways = np.array(codec.table, np.float32), 1 << codec.bits
    groups = len(table) // ways
    elements, codes, winners = k.stack(codec.run * 4), k.stack(codec.run * 4), k.stack(codec.run * groups)
    k.store(y, elements)
    least = k.variable(0.0, groups)
    for n in k.range(0, codec.run):
        element, before = k.load(F32, elements + n * 4), least.get()
        best, winner = k.number(math.inf, groups), k.number(0, groups, I32)
        for way in range(ways):
            error = element - constants(k, table[way::ways])
            cost = before.shuffle(index % groups for index in range(way, len(table), ways)) + error * error
            best, winner = (cost < best).where(cost, best), (cost < best).where(winner.like(way), winner)
        least.set(best)
        k.store(winner.to(I8), winners + n * groups)
    lowest = least.equals(least.fold(Value.at_most)).mask()
    group = k.variable(k.overloaded("cttz", lowest, k.number(0, element=I1)))
    for n in (codec.run - 1 - back for back in k.range(0, codec.run)):
        index = group * ways + k.load(I8, winners + n * groups + group).to(I64)
        k.store(index.to(I32), codes + n * 4)
        k.store(k.load(F32, address_of(k, table) + index * 4), elements + n * 4)
        group.set(index & groups - 1)
    return k.load(I32, codes, codec.run), k.load(F32, elements, codec.run)
