"""What each quantised format means, and how to take its blocks apart.

A weight is `scale * (code - zero) + shift`. In a *grouped* format, 256 weights share a float16 scale and shift, which
each run of 16 or 32 multiplies by small integer *factors* of its own.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import Format

Bytes = NDArray[np.integer]
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8).view(
    np.uint8
)


class Scheme(NamedTuple):
    planes: tuple[int, ...]
    """How a code's bits are stored, lowest first. A code of eight bits is signed."""
    zero: int
    codes: Callable[[Bytes], Bytes]
    """From the format's blocks, one to a row: a byte for each weight."""
    factors: Callable[[Bytes], tuple[Bytes, ...]] | None = None
    """A signed byte for each run: those of the scale, then any of the shift."""
    runs: int = 1
    """In 32 weights."""


def _fields(data: Bytes, bits: int, length: int) -> Bytes:
    """Cuts each `length` bytes into their lowest `bits` bits, then the next lowest, and so on."""
    words = np.ascontiguousarray(data).view(f"u{min(length, 8)}")
    words = words.reshape(len(data), -1, 1, length // words.itemsize)
    mask = np.full(words.itemsize, 2**bits - 1, np.uint8).view(words.dtype)
    shifts = np.arange(0, 8, bits, dtype=words.dtype)[:, None]
    fields: Bytes = (words >> shifts & mask).view(np.uint8)
    return fields.reshape(len(data), -1)


def _six_bit_pairs(blocks: Bytes) -> tuple[Bytes, ...]:
    scales, shifts, both = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales, shifts = (np.hstack([x & 63, low | x >> 6 << 4]) for x, low in ((scales, both & 15), (shifts, both >> 4)))
    return scales, -shifts


def _join(low: Bytes, high: Bytes, bits: int = 4) -> Bytes:
    return low | high * np.uint8(1 << bits)


SCHEMES: Mapping[Format, Scheme] = {
    "q8_0": Scheme((8,), 0, lambda b: b[:, 2:]),
    "q4_0": Scheme((4,), 8, lambda b: _fields(b[:, 2:], 4, 16)),
    "q4_1": Scheme((4,), 0, lambda b: _fields(b[:, 4:], 4, 16)),
    "q5_0": Scheme((4, 1), 16, lambda b: _join(_fields(b[:, 6:], 4, 16), _fields(b[:, 2:6], 1, 1))),
    "q5_1": Scheme((4, 1), 0, lambda b: _join(_fields(b[:, 8:], 4, 16), _fields(b[:, 4:8], 1, 1))),
    "iq4_nl": Scheme((8,), 0, lambda b: _NONLINEAR[_fields(b[:, 2:], 4, 16)]),
    "iq4_xs": Scheme(
        (8,),
        0,
        lambda b: _NONLINEAR[_fields(b[:, 8:], 4, 16)],
        lambda b: (_join(_fields(b[:, 4:8], 4, 1), _fields(b[:, 2:4], 2, 1)) - 32,),
    ),
    "q2_k": Scheme((2,), 0, lambda b: _fields(b[:, 16:80], 2, 32), lambda b: (b[:, :16] & 15, -(b[:, :16] >> 4)), 2),
    "q3_k": Scheme(
        (2, 1),
        4,
        lambda b: _join(_fields(b[:, 32:96], 2, 32), _fields(b[:, :32], 1, 32), 2),
        lambda b: (_join(_fields(b[:, 96:104], 4, 8), _fields(b[:, 104:108], 2, 4)) - 32,),
        2,
    ),
    "q4_k": Scheme((4,), 0, lambda b: _fields(b[:, 16:], 4, 32), _six_bit_pairs),
    "q5_k": Scheme((4, 1), 0, lambda b: _join(_fields(b[:, 48:], 4, 32), _fields(b[:, 16:48], 1, 32)), _six_bit_pairs),
    "q6_k": Scheme(
        (4, 2),
        32,
        lambda b: _join(_fields(b[:, :128], 4, 64), _fields(b[:, 128:192], 2, 32)),
        lambda b: (b[:, 192:208],),
        2,
    ),
}
