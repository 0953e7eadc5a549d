"""State spaces: the memory that a sequence keeps between steps, in pages that the executor hands out."""

from dataclasses import dataclass

from .weights import Format

PAGE_TOKENS = 32


@dataclass(frozen=True)
class KVSpace:
    """Keys and values. A page holds PAGE_TOKENS consecutive positions, for every layer and head."""

    name: str
    layers: int
    heads: int
    head_size: int
    format: Format


@dataclass(frozen=True)
class RecurrentSpace:
    """A page holds one sequence's whole state: `width` float32 values for each layer."""

    name: str
    layers: int
    width: int


StateSpace = KVSpace | RecurrentSpace
