"""Finds the tensors in a GGUF file and its further parts, and rearranges their rows without expanding them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import BLOCKS, FLOAT_TYPES, Floats, Format, LoadError

from ..checkpoint import Tensor
from ..digests import Digest
from .header import Header

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
FORMATS: Mapping[int, Format] = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 10: "q2_k",
    11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 20: "iq4_nl", 23: "iq4_xs", 30: "bf16",
}  # fmt: skip
"""By GGML's numbers. Other types are expanded to float32, which alone holds all their values exactly."""


@dataclass(frozen=True)
class Stored:
    """Rows that lie together in a file."""

    file: Digest
    offset: int
    shape: tuple[int, ...]
    type: int
    order: NDArray[np.integer] | None = None
    """Which of the stored rows comes in each place. A vector's rows are its elements."""

    @property
    def size(self) -> int:
        values, size = _block(self.type)
        return math.prod(self.shape) // values * size

    @property
    def quantised(self) -> bool:
        return FORMATS.get(self.type) not in FLOAT_TYPES

    def split(self, counts: Mapping[str, int]) -> Iterator[tuple[str, Self]]:
        """Named runs of rows, which add up to the whole. If one cannot be, there are none."""
        offset = self.offset
        for name, count in counts.items() if min(counts.values()) > 0 else ():
            part = replace(self, offset=offset, shape=(count, *self.shape[1:]))
            offset += part.size
            yield name, part

    def reshaped(self, *shape: int) -> Self:
        return replace(self, shape=shape) if math.prod(shape) == math.prod(self.shape) else self

    def reordered(self, order: NDArray[np.integer]) -> Self:
        """One of the wrong size is left alone, to be refused for its shape."""
        return replace(self, order=order) if len(order) == self.shape[0] else self

    def read(self) -> NDArray[Any]:
        data = np.fromfile(self.file.path, np.uint8, self.size, offset=self.offset)
        self.file.require_unchanged()
        data, format = data.reshape(*self.shape[:-1], -1), FORMATS.get(self.type)
        stored = data.view(FLOAT_TYPES.get(format, np.uint8)) if format else _expand(data, self.type)
        return stored if self.order is None else stored[self.order]

    def identity(self) -> str:
        order = "" if self.order is None else self.order.tobytes().hex()
        maker = "" if self.type in FORMATS else version("gguf")
        return self.file.identity(f"{self.offset} {self.shape} {order} {maker}")

    def tensor(self) -> Tensor:
        return Tensor(self.shape, FORMATS.get(self.type, "f32"), self.read, self.identity)

    def changed(self, change: Callable[[Floats], Floats]) -> Tensor:
        """For the vectors that the converter did arithmetic on, which it keeps in float32."""
        dtype = "f32" if FORMATS.get(self.type) == "f32" else f"{FORMATS.get(self.type, self.type)} in place of f32"
        return Tensor(self.shape, dtype, lambda: change(self.read()), lambda: f"{self.identity()} {change.__name__}")


def find_tensors(first: Header) -> dict[str, Stored]:
    """Of all the parts, each checked to hold what its header lists."""
    tensors: dict[str, Stored] = {}
    for part in _parts(first):
        path, end = part.file.path, part.end
        for name, (shape, kind, offset) in sorted(part.entries.items(), key=lambda item: item[1].offset):
            if name in tensors:
                raise LoadError(f"tensor {name!r} is in both {tensors[name].file.path.name} and {path.name}")
            try:
                values, _ = _block(kind)
            except (ValueError, NotImplementedError) as error:
                raise LoadError(f"tensor {name!r} in {path.name} is of a type that cannot be read: {error}") from error
            tensors[name] = stored = Stored(part.file, part.end + offset, shape, kind)
            if shape[-1] % values or not end <= stored.offset < end + part.alignment:
                raise LoadError(f"{path} has a damaged header: tensor {name!r} does not fit its place")
            end = stored.offset + stored.size
        if part.entries and end > part.file.stamp.size:
            raise LoadError(f"{path} is truncated: it has {part.file.stamp.size:,} bytes of {end:,}")
    if (count := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise LoadError(f"the parts of {first.file.path} hold {len(tensors)} tensors, not {count}")
    return tensors


def _parts(first: Header) -> Iterator[Header]:
    path, count = first.file.path, first.metadata.get("split.count") or 1
    named = PART.fullmatch(path.name)
    if count != 1 and not (named and (int(named[2]), int(named[3])) == (1, count)):
        raise LoadError(f"{path} is one of {count} parts, of which the first must end in -00001-of-{count:05}.gguf")
    yield first
    for number in range(1, count):
        assert named
        part = Header(path.with_name(f"{named[1]}-{number + 1:05}{path.name[named.end(2) :]}"))
        if any(
            part.metadata.get(f"split.{key}") != wanted
            for key, wanted in (
                ("no", number),
                ("count", count),
                ("tensors.count", first.metadata.get("split.tensors.count")),
            )
        ):
            raise LoadError(f"{part.file.path} is not part {number + 1} of the same model as {path.name}")
        yield part


@cache
def _block(kind: int) -> tuple[int, int]:
    """Its values and its bytes. It raises for a type that cannot be expanded."""
    if kind in FORMATS:
        return BLOCKS[FORMATS[kind]][:2]
    import gguf

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
    _expand(np.zeros((1, size), np.uint8), kind)
    return values, size


def _expand(data: NDArray[np.uint8], kind: int) -> Floats:
    import gguf

    return gguf.dequantize(data, gguf.GGMLQuantizationType(kind)).astype(np.float32, copy=False)
