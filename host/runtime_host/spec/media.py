"""Images in a prompt, for an Engine with the capability "images".

The host decodes an image, and cuts it into tiles as the Engine says. In a lane's tokens, each row of a tile's encoding
is a *stand-in*: an integer far past any vocabulary, made of the tile's SHA-256 and the row's number. So whatever is
keyed by tokens, from the prefix cache to a receipt, is keyed by the pixels too.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from .hooks import hookspec

STAND_IN_BYTES = 32
LEAST_STAND_IN = 1 << (8 * STAND_IN_BYTES - 1)

Size = tuple[int, int]
"""Width and height."""


class Tile(NamedTuple):
    box: tuple[int, int, int, int]
    """Left, top, right and bottom."""
    size: Size
    """What that part is resized to."""
    rows: int


class Tiling(NamedTuple):
    sizes: Sequence[Size]
    """The image is resized to each in turn, and the tiles are cut from the last."""
    resample: int
    """Pillow's number for the filter."""
    tiles: Sequence[Tile]
    text: str
    """What the prompt says in the image's place."""
    token: int
    """The text has this once for each row of each tile, where the stand-ins go."""


@dataclass(frozen=True)
class Media:
    """One tile."""

    size: Size
    pixels: bytes = field(repr=False)
    """Red, green and blue, row by row."""
    rows: int
    stand_ins: range = field(init=False)

    def __post_init__(self) -> None:
        digest = hashlib.sha256(repr(self.size).encode() + self.pixels).digest()
        first = LEAST_STAND_IN | int.from_bytes(digest[:-4]) << 32
        object.__setattr__(self, "stand_ins", range(first, first + self.rows))


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """As int32, with -1 for each stand-in; and then the stand-ins."""
    try:
        return array("i", tokens).tobytes()
    except OverflowError:
        narrow = array("i", (token if token < LEAST_STAND_IN else -1 for token in tokens))
        return b"".join([narrow, *(token.to_bytes(STAND_IN_BYTES) for token in tokens if token >= LEAST_STAND_IN)])


def unpack_tokens(data: memoryview, count: int) -> tuple[list[int], memoryview]:
    """The tokens at the start of `data`, and what follows them."""
    tokens, data = data[: 4 * count].cast("i").tolist(), data[4 * count :]
    for index, token in enumerate(tokens):
        if token < 0:
            tokens[index], data = int.from_bytes(data[:STAND_IN_BYTES]), data[STAND_IN_BYTES:]
    return tokens, data


class MediaHooks(Protocol):
    """A plan that prefills a stand-in is refused, unless its tile is bound to that lane."""

    @hookspec(firstresult=True)
    def media_probe(self, size: Size, brief: bool) -> Tiling:
        """How an image of this size enters a prompt; with `brief`, in as few tokens as the model allows."""

    @hookspec(firstresult=True)
    def media_encode(self, errand: int, media: Media, namespace: str) -> None:
        """Open an errand whose result is a handle on a tile's encoding. Those are reused only within a namespace."""

    @hookspec(firstresult=True)
    def media_bind(self, lane: int, handle: int) -> None:
        """Give a lane an encoding, for as long as it needs it. Raises StateError if either is unknown."""

    @hookspec(firstresult=True)
    def media_release(self, handle: int) -> None:
        """No more lanes will be bound to it. One that is gone already is no error."""
