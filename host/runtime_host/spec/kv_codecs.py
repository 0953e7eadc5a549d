"""The coded formats of keys and values, in NumPy. They define what every Device must store.

All have one scheme. A head is cut into *runs*. A run is rotated, which spreads an outlier over all its elements, and
each element becomes a few bits of a *stream*, which index a table. One 16-bit scale restores the run's size. Rotation
keeps dot products, so a kernel can rotate the query and the result, and never turn a stored run back.

Every sum here is taken by halves in float32, so a kernel that does the same gets the same codes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import kv_tables as tables
from .kv_tables import Table
from .weights import BLOCK, FLOAT_TYPES, Floats

Bytes = NDArray[np.uint8]
CodecName = Literal["turbo3", "turbo4", "tbq3", "turbo3_tcq", "qjl", "polar", "polar_residual"]
CodedFormat = Literal["turboquant_q3", "turboquant_q4", "turbo3_tcq", "qjl", "polarquant"]

CODED_FORMATS: Mapping[str, tuple[CodecName, CodecName]] = {
    "turboquant_q3": ("turbo3", "tbq3"),
    "turboquant_q4": ("turbo4", "turbo4"),
    "turbo3_tcq": ("turbo3_tcq", "tbq3"),
    "qjl": ("qjl", "tbq3"),
    "polarquant": ("polar", "polar"),
}
"""The codec of the keys, and that of the values."""
LONGEST_RUN = 128
_SCALE_BITS = 16


@dataclass(frozen=True)
class Codec:
    """Its methods take and give arrays whose last axis is one run."""

    run: int
    rotations: tuple[tuple[Table, ...], ...]
    """Each is rows of factors, with a Walsh-Hadamard transform between rows. Their results lie end to end."""
    table: Table
    bits: int
    """Element `n` is the entry whose number starts at bit `n * bits` of the stream. In a trellis, those overlap."""
    layout: tuple[int, ...] = field(repr=False)
    """For each bit of a block, its place in the scale followed by the stream, or -1 for a zero."""
    share: float = 1.0
    """The part of a run's norm that the table's entries are measured in."""
    fitted: bool = False
    """Whether the scale is set so that the run decodes to its own norm. If not, it is the norm times `share`."""
    scale_format: Literal["f16", "bf16"] = "f16"

    @property
    def width(self) -> int:
        """The elements of a rotated run."""
        return self.run * len(self.rotations)

    @property
    def block_bytes(self) -> int:
        return len(self.layout) // 8

    @property
    def index_bits(self) -> int:
        return len(self.table).bit_length() - 1

    @property
    def trellis(self) -> bool:
        return self.index_bits > self.bits

    @cached_property
    def bounds(self) -> Floats:
        """Without a trellis, an element's code is how many of these it reaches. A lone sign bit leaves out zero."""
        return np.array([(a + b) / 2 for a, b in pairwise(self.table)] if self.bits > 1 else [1e-37], np.float32)

    def encode(self, x: Floats) -> Bytes:
        return self.pack(self.rotate(x), _norm(x))

    def decode(self, blocks: Bytes) -> Floats:
        return self.rotate_back(self.unpack(blocks))

    def rotate(self, x: Floats) -> Floats:
        return np.concatenate([_rotated(x, rows) for rows in self.rotations], axis=-1)

    def rotate_back(self, y: Floats) -> Floats:
        """The transpose of `rotate`."""
        parts = zip(np.split(y, len(self.rotations), axis=-1), self.rotations, strict=True)
        x: Floats = np.add.reduce([_rotated(part, rows[::-1]) for part, rows in parts])
        return x

    def pack(self, y: Floats, norm: Floats) -> Bytes:
        """The block for a rotated run, given its norm before rotation."""
        scale, table = norm * self.share, np.array(self.table, np.float32)
        unit: NDArray[Any] = y / np.where(scale > 0, scale, 1)
        codes = _best_path(unit, table, self.bits) if self.trellis else np.searchsorted(self.bounds, unit, "right")
        codes = np.where(scale > 0, codes, 0)
        if self.fitted:
            scale = scale / _norm(table[codes])
        if self.scale_format == "f16":  # Halves round up, not to even.
            scale = np.where(np.isnan(scale), scale, ((scale.view(np.int32) + 0x1000) & -0x2000).view(np.float32))
        source = np.zeros((*y.shape[:-1], self._places.max() + 2), np.uint8)
        source[..., :_SCALE_BITS] = _bits(scale.astype(FLOAT_TYPES[self.scale_format]).view(np.uint8))
        source[..., self._places] = codes[..., None] >> np.arange(self.index_bits) & 1
        return _bytes(source.take(self.layout, axis=-1))

    def unpack(self, blocks: Bytes) -> Floats:
        """The rotated run that a block stands for."""
        source = _bits(blocks).take(self._homes, axis=-1)
        scale = _bytes(source[..., :_SCALE_BITS]).view(FLOAT_TYPES[self.scale_format]).astype(np.float32)
        codes = sum(source[..., places].astype(np.uint16) << bit for bit, places in enumerate(self._places.T))
        y: Floats = np.array(self.table, np.float32).take(codes) * scale
        return y

    @cached_property
    def _places(self) -> NDArray[Any]:
        return _code_places(self.width, self.bits, self.index_bits)

    @cached_property
    def _homes(self) -> list[int]:
        return [self.layout.index(place) for place in range(self._places.max() + 1)]


class _ResidualPolar(Codec):
    """Polar, with one more bit: the sign of the error along a fixed direction. Decoding takes a fixed step that way.

    The step is about five times the error that it corrects, so no KV format uses it.
    """

    def pack(self, y: Floats, norm: Floats) -> Bytes:
        blocks = super().pack(y, norm)
        blocks[..., -self.run // 8] = ((y - super().unpack(blocks)) * tables.SIGNS_RESIDUAL[: self.run]).sum(-1) > 0
        return blocks

    def unpack(self, blocks: Bytes) -> Floats:
        norm = blocks[..., :2].copy().view(np.float16).astype(np.float32)
        step = np.where(blocks[..., -self.run // 8, None] & 1, norm, -norm) * (0.5 / self.run)
        return (super().unpack(blocks) + step * tables.SIGNS_RESIDUAL[: self.run]).astype(np.float32)


class Codecs(NamedTuple):
    keys: Codec
    values: Codec

    def token_bytes(self, width: int) -> int:
        """For `width` columns of keys, and as many of values."""
        return sum(width // each.run * each.block_bytes for each in self)

    def encode(self, keys: Floats, values: Floats) -> Bytes:
        """Each token's blocks, along the last axis: those of its keys, and then those of its values."""
        blocks = [each.encode(x.reshape(-1, each.run)) for each, x in zip(self, (keys, values), strict=True)]
        return np.concatenate([part.reshape(*keys.shape[:-1], -1) for part in blocks], axis=-1)

    def decode(self, tokens: Bytes, width: int) -> Floats:
        """From a row of bytes for each token, an array of (token, key or value, column)."""
        parts = zip(self, np.hsplit(tokens, [width // self.keys.run * self.keys.block_bytes]), strict=True)
        runs = [each.decode(part.reshape(len(tokens), -1, each.block_bytes)) for each, part in parts]
        return np.stack([x.reshape(-1, width) for x in runs], axis=1)


def codecs_for(format: str, head_size: int) -> Codecs:
    """Those of one of CODED_FORMATS."""
    return Codecs(*(codec(name, math.gcd(head_size, LONGEST_RUN)) for name in CODED_FORMATS[format]))


@cache
def codec(name: CodecName, run: int = LONGEST_RUN) -> Codec:
    """With runs of 128, the blocks are Eliza-1's. A run of 64 or 32 takes the first signs, and tables scaled to it.

    qjl keeps its 256 bits for a run of 64, and has 128 for one of 32.
    """
    scale, ones = range(_SCALE_BITS), (1.0,) * run
    before, after = tables.SIGNS_BEFORE[:run], tables.SIGNS_AFTER[:run]
    turbo, stretch = (_rotation(before, after),), math.sqrt(LONGEST_RUN / run)
    small = (_rotation(tables.SIGNS_32, ones[:BLOCK]),)
    match name:
        case "turbo4":
            pairs = _code_places(BLOCK, 4).reshape(2, -1, 4).swapaxes(0, 1)
            return Codec(BLOCK, small, tables.TURBO4, 4, _joined(scale, pairs), share=BLOCK**-0.5)
        case "tbq3":
            return Codec(BLOCK, small, tables.TBQ3, 3, _joined(scale, _code_places(BLOCK, 3)), share=BLOCK**-0.5)
        case "turbo3":
            blocks = _code_places(run, 3).reshape(-1, BLOCK, 3)
            layout = _joined(*(part for block in blocks for part in (scale, block[:, :2], block[:, 2])))
            return Codec(run, turbo, _scaled(tables.TURBO3, stretch), 3, layout, fitted=True)
        case "turbo3_tcq":
            layout = _joined(range(_SCALE_BITS + 3 * run + 6), [-1] * 10)
            return Codec(run, turbo, _scaled(tables.TRELLIS, stretch), 3, layout, fitted=True)
        case "qjl":
            # The format leaves its projection open. Orthogonal ones give about a third of a Gaussian one's variance.
            count = 2 if run == LONGEST_RUN else 4
            signs = np.reshape(tables.SIGNS_BEFORE + tables.SIGNS_AFTER, (-1, run)).tolist()
            rotations = tuple(_rotation(tuple(signs[n]), tuple(signs[n - 1]), ones) for n in range(count))
            table = _scaled((-1, 1), math.sqrt(math.pi / 2 / run) / count)
            return Codec(run, rotations, table, 1, _joined(_code_places(count * run, 1), scale), scale_format="bf16")
        case "polar" | "polar_residual":
            kind, layout = (
                Codec if name == "polar" else _ResidualPolar,
                _joined(scale, _code_places(run, 4), [-1] * run),
            )
            return kind(run, (_rotation(ones, ones),), _scaled(tables.POLAR, run**-0.5), 4, layout)


def _rotation(*signs: Table) -> tuple[Table, ...]:
    return (*signs[:-1], _scaled(signs[-1], len(signs[0]) ** ((1 - len(signs)) / 2)))


def _scaled(table: Table, factor: float) -> Table:
    return tuple(np.multiply(table, factor).astype(np.float32).tolist())


def _code_places(count: int, bits: int, index_bits: int | None = None) -> NDArray[Any]:
    return _SCALE_BITS + np.arange(count)[:, None] * bits + np.arange(index_bits or bits)


def _joined(*parts: Any) -> tuple[int, ...]:
    return tuple(np.concatenate(parts, axis=None).tolist())


def _bits(packed: Bytes) -> Bytes:
    return np.unpackbits(packed, axis=-1, bitorder="little")


def _bytes(bits: Bytes) -> Bytes:
    return np.packbits(bits, axis=-1, bitorder="little")


def _norm(x: Floats) -> Floats:
    total = x * x
    while total.shape[-1] > 1:
        total = np.add(*np.split(total, 2, axis=-1))
    norm: Floats = np.sqrt(total)
    return norm


def _rotated(x: Floats, rows: tuple[Table, ...]) -> Floats:
    x = x * np.array(rows[0], np.float32)
    for row in rows[1:]:
        for _ in range(len(row).bit_length() - 1):  # Each pass pairs neighbours, and so brings the next pairs together.
            x = np.concatenate([x[..., 0::2] + x[..., 1::2], x[..., 0::2] - x[..., 1::2]], axis=-1)
        x = x * np.array(row, np.float32)
    return x


def _best_path(y: Floats, table: Floats, bits: int) -> NDArray[Any]:
    """Viterbi's search for the overlapping indexes of least squared error. The lowest wins a tie.

    An index's high bits are the next one's low bits, so the indexes that share them compete as a *group*.
    """
    runs, ways = y.reshape(-1, y.shape[-1]), 1 << bits
    least, winners = np.zeros((len(runs), len(table) // ways), np.float32), []
    for column in runs.T:
        costs = (np.tile(least, ways) + np.square(column[:, None] - table)).reshape(len(runs), -1, ways)
        least = costs.min(axis=2)
        winners.append(costs.argmin(axis=2).astype(np.uint8))
    group, path = least.argmin(axis=1), []
    for winner in reversed(winners):
        path.append(group * ways + winner[np.arange(len(runs)), group])
        group = path[-1] % least.shape[1]
    return np.stack(path[::-1], axis=1).reshape(y.shape)
