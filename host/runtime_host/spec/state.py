"""State spaces: the memory that a sequence keeps between steps, in pages that the executor hands out."""

from dataclasses import dataclass
from typing import Literal, get_args

from .errors import LoadError
from .kv_codecs import CODED_FORMATS, Codecs, CodedFormat, codecs_for
from .weights import BLOCK, FLOAT_TYPES, Format

PAGE_TOKENS = 32
KVFormat = Literal["f32", "f16", "bf16", "q8_0", CodedFormat]
"""What `--kv-cache` offers. A Device's `page_bytes` refuses those that it lacks."""

Encoding = Literal["lossless", "q8", "q4"]
"""How state is kept outside the pool. Rounding *taints* it, and all that is computed from it, for good."""
ENCODINGS: tuple[Encoding, ...] = get_args(Encoding)
"""From the most exact to the least."""


def taints_within(precision: Encoding) -> tuple[Encoding, ...]:
    """Those that a request for this precision accepts, the most exact first."""
    return ENCODINGS[: ENCODINGS.index(precision) + 1]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KVSpace:
    """Keys and values. A page holds PAGE_TOKENS consecutive positions, for every layer and head."""

    name: str
    layers: int
    heads: int
    head_size: int
    format: Format | CodedFormat
    window: int | None = None
    """If set, the space is a ring: no row looks further back than this, so older pages are taken for other uses."""

    def __post_init__(self) -> None:
        if self.format not in FLOAT_TYPES and self.head_size % BLOCK:
            raise LoadError(
                f"Keys and values in {self.format} need a head size that {BLOCK} divides, not {self.head_size}."
            )

    @property
    def codecs(self) -> Codecs | None:
        """What defines its format, if that is a coded one."""
        return codecs_for(self.format, self.head_size) if self.format in CODED_FORMATS else None


@dataclass(frozen=True)
class RecurrentSpace:
    """A page holds one sequence's whole state: `width` float32 values for each layer."""

    name: str
    layers: int
    width: int


StateSpace = KVSpace | RecurrentSpace
