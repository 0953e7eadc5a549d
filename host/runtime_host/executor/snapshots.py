"""State as bytes. The work is in generators that yield its cost after each page, so that it can be spread over ticks.

A snapshot is an envelope, the packed tokens from `start` to `end`, their pages in each paged space in turn, the pages
of each tail if it has the boundary, and an XXH3-128 checksum of all that.
"""

import hashlib
import struct
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from runtime_host.spec import (
    ENCODINGS,
    FLOAT_TYPES,
    PAGE_TOKENS,
    Device,
    Encoding,
    Format,
    KVSpace,
    Obstacle,
    StateError,
    StateSpace,
    Weight,
    decode,
    encode,
    pack_tokens,
    pages_for,
    unpack_tokens,
)

from .state import State
from .tails import Tail

T = TypeVar("T")
Work = Generator[int, None, T]

_TAG = b"RHSTATE1"
_ENVELOPE = struct.Struct("<8s32sQQBB?5x")
"""The tag and version, the provenance, start, end, the taint, the encoding, and whether it has the boundary."""
_CHECKSUM = xxhash.xxh3_128().digest_size
_LOSSY: dict[Encoding, Format] = {"q8": "q8_0", "q4": "q4_0"}
_LOSSY_COST = 32
"""Rounding a byte takes about as long as copying this many."""


class Part(NamedTuple):
    """Some of a State. `start` begins a page."""

    start: int
    end: int
    boundary: bool
    encoding: Encoding


class _Codec:
    """For one page. Only a full page of floats is rounded: stale values would set the scales of the rest."""

    def __init__(self, device: Device, space: StateSpace, part: Part, index: int) -> None:
        self._device, self._space, self._format = device, space, None
        self.size = self.cost = device.page_bytes(space)
        if isinstance(space, KVSpace) and space.format in FLOAT_TYPES and index < part.end // PAGE_TOKENS:
            self._type, self._format = FLOAT_TYPES[space.format], _LOSSY.get(part.encoding)
        if self._format:
            self.size = Weight("", (self.size // self._type.itemsize,), self._format, np.empty(0).copy).size
            self.cost *= _LOSSY_COST

    def read(self, page: int) -> bytes:
        content = self._device.read_page(self._space, page)
        if not self._format:
            return content
        with np.errstate(all="ignore"):
            return encode(np.frombuffer(content, self._type).astype(np.float32), self._format).tobytes()

    def write(self, page: int, content: memoryview) -> None:
        if self._format:
            content = decode(np.frombuffer(content, np.uint8), self._format).astype(self._type).view(np.uint8).data
        self._device.write_page(self._space, page, bytes(content))


def _paged(state: State, part: Part, index: int) -> list[_Codec]:
    return [_Codec(state.spaces.device, space, part, index) for space in state.spaces.paged]


def _trailing(tail: Tail, part: Part) -> Iterator[tuple[_Codec, int]]:
    for index, page in zip(tail.span(tail.pool.space, part.end), tail.pages, strict=True):
        yield _Codec(tail.pool.device, tail.pool.space, part, index), page


def _pages(state: State, part: Part) -> Iterator[tuple[_Codec, int]]:
    for index in range(part.start // PAGE_TOKENS, pages_for(part.end)):
        yield from ((codec, state.table[index]) for codec in _paged(state, part, index))
    for tail in state.tails if part.boundary else ():
        yield from _trailing(tail, part)


def pages_size(state: State, part: Part) -> int:
    return sum(codec.size for codec, _ in _pages(state, part))


def read_pages(state: State, part: Part) -> Work[list[bytes]]:
    contents = []
    for codec, page in _pages(state, part):
        contents.append(codec.read(page))
        yield codec.cost
    return contents


def write_pages(state: State, part: Part, tokens: Sequence[int], contents: memoryview) -> Work[None]:
    """Extend a state that reaches `part.start` with `tokens` from there. Whole pages that it has are kept."""
    state.rewind()
    state.tokens[part.start :] = tokens
    for index in range(part.start // PAGE_TOKENS, pages_for(part.end)):
        codecs, new = _paged(state, part, index), index == len(state.pages)
        if new and not state.spaces.pool.room:
            raise StateError(Obstacle.NO_ROOM, "The pool is full.")
        state.resize(max(state.position, min((index + 1) * PAGE_TOKENS, part.end)))
        for codec in codecs:
            if new:
                codec.write(state.table[index], contents[: codec.size])
            contents = contents[codec.size :]
        if new:
            state.settle(min((index + 1) * PAGE_TOKENS, part.end))
            yield sum(codec.cost for codec in codecs)
    tails = [pool.open(part.end) for pool in state.spaces.tails if part.boundary]
    try:
        for codec, page in (entry for tail in tails for entry in _trailing(tail, part)):
            codec.write(page, contents[: codec.size])
            contents = contents[codec.size :]
            yield codec.cost
        state.tails, tails = tails, []
    finally:
        for tail in tails:
            tail.close()


def snapshot_size(state: State, part: Part) -> int:
    tokens = pack_tokens(state.tokens[part.start : part.end])
    return _ENVELOPE.size + len(tokens) + pages_size(state, part) + _CHECKSUM


def snapshot(state: State, part: Part, identity: str) -> Work[bytes]:
    encoding = ENCODINGS.index(part.encoding)
    taint = max(ENCODINGS.index(state.scope.taint), encoding)
    provenance = _provenance(state, part.start, identity)
    contents = [
        _ENVELOPE.pack(_TAG, provenance, part.start, part.end, taint, encoding, part.boundary),
        pack_tokens(state.tokens[part.start : part.end]),
        *(yield from read_pages(state, part)),
    ]
    checksum = xxhash.xxh3_128()
    for content in contents:
        checksum.update(content)
    return b"".join([*contents, checksum.digest()])


def restore(state: State, snapshot: bytes, identity: str) -> Work[None]:
    whole = memoryview(snapshot)[:-_CHECKSUM]
    if len(whole) < _ENVELOPE.size or xxhash.xxh3_128_digest(whole) != snapshot[-_CHECKSUM:]:
        raise StateError(Obstacle.BAD_SNAPSHOT, "The snapshot is torn or corrupt.")
    tag, provenance, start, end, taint, encoding, boundary = _ENVELOPE.unpack_from(whole)
    if tag != _TAG:
        raise StateError(Obstacle.BAD_SNAPSHOT, "The snapshot is of another version.")
    if not start <= state.position <= end:
        raise StateError(Obstacle.OUT_OF_BOUNDARY, f"The sequence ends outside the snapshot's {start} to {end}.")
    tokens, pages = unpack_tokens(whole[_ENVELOPE.size :], end - start)
    shared = state.tokens[start : state.position]
    if provenance != _provenance(state, start, identity) or tokens[: len(shared)] != shared:
        raise StateError(Obstacle.BAD_SNAPSHOT, "The snapshot is of another model, namespace or prefix.")
    if taint > ENCODINGS.index(state.scope.taint):
        raise StateError(Obstacle.BAD_SNAPSHOT, f"The snapshot was rounded to {ENCODINGS[taint]}.")
    yield from write_pages(state, Part(start, end, boundary, ENCODINGS[encoding]), tokens, pages)


def _provenance(state: State, start: int, identity: str) -> bytes:
    origin = ascii((identity, state.scope.namespace)).encode()
    return hashlib.sha256(origin + pack_tokens(state.tokens[:start])).digest()
