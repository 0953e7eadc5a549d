"""Named, lazily read tensors, and the formats that they are stored in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Format = Literal[
    "f32", "f16", "bf16", "q8_0", "q4_0",
    "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
    "mlx2_32", "mlx3_32", "mlx4_32", "mlx5_32", "mlx6_32", "mlx8_32",
    "mlx2_64", "mlx3_64", "mlx4_64", "mlx5_64", "mlx6_64", "mlx8_64",
    "mlx2_128", "mlx3_128", "mlx4_128", "mlx5_128", "mlx6_128", "mlx8_128",
]  # fmt: skip
"""Those after q4_0 come only from GGUF and MLX files. Nothing is rounded to them, so test them with `Weight.random`.

A block of mlx4_64 is a float32 scale and bias, then 64 codes of 4 bits, from the lowest bit up: scale * code + bias.
"""

FLOAT_TYPES: Mapping[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
BLOCK = 32
"""How many values of a row share one scale in q8_0 and q4_0."""
_RECODED_AT_ONCE = 1 << 20


class Blocks(NamedTuple):
    """How a format cuts up a row. A quantised row is a whole number of blocks."""

    values: int
    bytes: int
    scales: tuple[int, ...] = ()
    """Where in a block its floats lie."""
    scale_type: type[np.floating[Any]] = np.float16


def _mlx_blocks(format: str) -> Blocks:
    bits, values = map(int, format.removeprefix("mlx").split("_"))
    return Blocks(values, 8 + values * bits // 8, (0, 4), np.float32)


BLOCKS: Mapping[Format, Blocks] = {
    "f32": Blocks(1, 4),
    "f16": Blocks(1, 2),
    "bf16": Blocks(1, 2),
    "q8_0": Blocks(BLOCK, 34, (0,)),
    "q4_0": Blocks(BLOCK, 18, (0,)),
    "q4_1": Blocks(BLOCK, 20, (0, 2)),
    "q5_0": Blocks(BLOCK, 22, (0,)),
    "q5_1": Blocks(BLOCK, 24, (0, 2)),
    "iq4_nl": Blocks(BLOCK, 18, (0,)),
    "iq4_xs": Blocks(256, 136, (0,)),
    "q2_k": Blocks(256, 84, (80, 82)),
    "q3_k": Blocks(256, 110, (108,)),
    "q4_k": Blocks(256, 144, (0, 2)),
    "q5_k": Blocks(256, 176, (0, 2)),
    "q6_k": Blocks(256, 210, (208,)),
    **{format: _mlx_blocks(format) for format in get_args(Format) if format.startswith("mlx")},
}


def encode(values: Floats, format: Format) -> NDArray[Any]:
    """Round `values` to `format`. A quantised row becomes bytes, in GGUF's block layout."""
    if format in FLOAT_TYPES:
        return values.astype(FLOAT_TYPES[format], copy=False)
    import gguf

    return gguf.quantize(values, gguf.GGMLQuantizationType[format.upper()])


def decode(stored: NDArray[Any], format: Format) -> Floats:
    """The values that `stored` stands for. Every format fits float32 without rounding."""
    if format in FLOAT_TYPES:
        return stored.astype(np.float32, copy=False)
    if format.startswith("mlx"):
        blocks = stored.reshape(-1, BLOCKS[format].bytes)
        bits = np.unpackbits(blocks[:, 8:], axis=1, bitorder="little").reshape(len(blocks), BLOCKS[format].values, -1)
        codes, pairs = np.packbits(bits, axis=2, bitorder="little")[..., 0], blocks[:, :8].view(np.float32)
        return np.asarray(pairs[:, :1] * codes + pairs[:, 1:]).reshape(*stored.shape[:-1], -1)
    import gguf

    return gguf.dequantize(stored, gguf.GGMLQuantizationType[format.upper()])


@cache
def _quantiser_version() -> str:
    return version("gguf")


@dataclass(frozen=True, eq=False)
class Weight:
    """A vector, or a matrix of shape (outputs, inputs). Ops that share a tensor hold the same Weight."""

    name: str
    shape: tuple[int, ...]
    format: Format
    read: Callable[[], NDArray[Any]] = field(repr=False)
    """Returns the tensor as `encode` lays it out. Nothing is kept, so a Device's own copy is the only one."""
    identity: Callable[[], str] | None = field(default=None, repr=False)
    """Returns a name for the tensor's content, under which a Device may cache what it makes of it."""

    @classmethod
    def of(cls, name: str, values: ArrayLike) -> "Weight":
        """A float32 weight that is already in memory."""
        array = np.asarray(values, np.float32)
        return cls(name, array.shape, "f32", lambda: array)

    @classmethod
    def random(
        cls, name: str, shape: tuple[int, int], format: Format, rng: np.random.Generator, spread: float = 1
    ) -> "Weight":
        """A matrix in any format, with values of about `spread` in size. Quantised blocks are random in every field."""
        if format in FLOAT_TYPES:
            stored = encode(rng.standard_normal(shape, np.float32) * np.float32(spread), format)
        else:
            values, size, scales, kind = BLOCKS[format]
            stored = rng.integers(256, size=(shape[0], shape[1] // values * size), dtype=np.uint8)
            floats, places = stored.reshape(-1, size).view(kind), [at // kind().itemsize for at in scales]
            floats[:, places] = rng.uniform(-1, 1, (len(floats), len(places)))
            floats[:, places] /= decode(stored, format).std() / spread
        return cls(name, shape, format, lambda: stored)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * BLOCKS[self.format].bytes // BLOCKS[self.format].values

    def floats(self) -> Floats:
        return decode(self.read(), self.format)

    def converted(self, format: Format) -> "Weight":
        if format == self.format:
            return self
        source = self.identity
        identity = (lambda: f"{source()} {format} by gguf {_quantiser_version()}") if source else None
        return replace(self, format=format, read=lambda: _recoded(self, format), identity=identity)


def _recoded(weight: Weight, format: Format) -> NDArray[Any]:
    """Some rows at a time: in float32, a large table would take more memory than the whole model does."""
    stored = weight.read()
    if stored.ndim < 2:
        return encode(decode(stored, weight.format), format)
    step = -(-_RECODED_AT_ONCE // math.prod(weight.shape[1:]))
    for start in range(0, len(stored), step):
        part = encode(decode(stored[start : start + step], weight.format), format)
        if not start:
            whole = np.empty((len(stored), *part.shape[1:]), part.dtype)
        whole[start : start + step] = part
    return whole
