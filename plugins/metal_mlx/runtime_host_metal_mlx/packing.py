"""Lays quantised blocks out as MLX's products read them. No value changes, beyond the rounding of float32."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCKS, Floats, Format

Bytes = NDArray[np.uint8]
SMALLEST_GROUP = 32
MLX_FORMATS = frozenset(format for format in BLOCKS if format.startswith("mlx"))


class Groups(NamedTuple):
    """A value is its group's scale times its code, plus its group's bias."""

    words: NDArray[np.uint32]
    """The codes, end to end, from the lowest bit up."""
    scales: Floats
    biases: Floats
    bits: int
    size: int
    """The values in a group. Below SMALLEST_GROUP, the codes are padded to it, and so the inputs must be."""


def repack(stored: Bytes, format: Format) -> Groups:
    rows, blocks = len(stored), stored.reshape(-1, BLOCKS[format].bytes)
    if format in MLX_FORMATS:
        packed, (scales, biases) = blocks[:, 8:], blocks[:, :8].view(np.float32).T
        size = BLOCKS[format].values
        bits = packed.shape[1] * 8 // size
    else:
        bits, split = SPLITTERS[format]
        codes, scales, biases = split(blocks)
        size = codes.size // scales.size
        packed = _pack(np.pad(codes.reshape(-1, size), ((0, 0), (0, SMALLEST_GROUP - size))), bits)
    words = np.ascontiguousarray(packed).reshape(rows, -1).view(np.uint32)
    return Groups(words, scales.reshape(rows, -1), biases.reshape(rows, -1), bits, size)


def _pack(codes: Bytes, bits: int) -> Bytes:
    """Close up the gaps between eight codes at a time: in pairs, then in fours, then all."""
    eights = codes.view(np.uint64).reshape(-1, 1)
    for count, even in (1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF):
        eights = eights & np.uint64(even) | (eights & ~np.uint64(even)) >> np.uint64(count * (8 - bits))
    return eights.view(np.uint8)[:, :bits]


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(data: Bytes, run: int, bits: int) -> Bytes:
    """Each `run` bytes hold a run of fields in their lowest `bits` bits, the next run in the bits above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)
    return fields.reshape(len(data), -1)


Split = tuple[NDArray[Any], Floats, Floats]


def _centred(codes: NDArray[Any], scales: Floats, zero: int) -> Split:
    return codes, scales, scales * np.float32(-zero)


def _five_bits(data: Bytes) -> NDArray[Any]:
    return _fields(data[:, 4:], 16, 4) | _fields(data[:, :4], 1, 1) << 4


def _two_levels(blocks: Bytes, codes: NDArray[Any]) -> Split:
    """Eight scales and eight minima of six bits. The last four of each keep their top bits in the first four."""
    first, last = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4)
    both = np.concatenate([first & 63, last | first >> 6 << 4], axis=2)
    return codes, _half(blocks, 0) * both[:, 0], -_half(blocks, 2) * both[:, 1]


def _q6_k(blocks: Bytes) -> Split:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return _centred(codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), 32)


SPLITTERS: Mapping[Format, tuple[int, Callable[[Bytes], Split]]] = {
    "q8_0": (8, lambda b: _centred(b[:, 2:] ^ 128, _half(b, 0), 128)),
    "q4_0": (4, lambda b: _centred(_fields(b[:, 2:], 16, 4), _half(b, 0), 8)),
    "q4_1": (4, lambda b: (_fields(b[:, 4:], 16, 4), _half(b, 0), _half(b, 2))),
    "q5_0": (5, lambda b: _centred(_five_bits(b[:, 2:]), _half(b, 0), 16)),
    "q5_1": (5, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "q4_k": (4, lambda b: _two_levels(b, _fields(b[:, 16:], 32, 4))),
    "q5_k": (5, lambda b: _two_levels(b, _fields(b[:, 48:], 32, 4) | _fields(b[:, 16:48], 32, 1) << 4)),
    "q6_k": (6, _q6_k),
}
"""For each format, the bits in a code, and what gives the codes, scales and biases of an array of blocks."""
