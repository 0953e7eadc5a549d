"""Named, lazily read tensors, and the formats that they are stored in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Format = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]

FLOAT_TYPES: Mapping[Format, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
BLOCK = 32
"""How many values of a row share one scale in a quantised format."""
_BLOCK_BYTES: Mapping[Format, int] = {"f32": 128, "f16": 64, "bf16": 64, "q8_0": 34, "q4_0": 18}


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

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * _BLOCK_BYTES[self.format] // BLOCK

    def floats(self) -> Floats:
        return decode(self.read(), self.format)

    def converted(self, format: Format) -> "Weight":
        if format == self.format:
            return self
        source = self.identity
        identity = (lambda: f"{source()} {format} by gguf {_quantiser_version()}") if source else None
        return replace(self, format=format, read=lambda: encode(self.floats(), format), identity=identity)
