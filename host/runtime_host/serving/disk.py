"""The disk tier: cached prefixes as chains of snapshots, which outlast eviction and the process.

A chain is whole pieces of PIECE tokens, and then a last piece with the rest and the boundary. Each is named by a
hash of the model, the namespace, the encoding and every token up to its end, so chains share a common start.
"""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from runtime_host.scheduler import ARRIVAL_BYTES, Move, hold, run_op
from runtime_host.spec import Encoding, Engine, Generation, Obstacle, StateError, pack_tokens, taints_within

from .shelf import Shelf

PIECE = 128
_SLICE_BYTES = 2 << 20
_REST = 100
"""While lanes run, saving rests this many times as long as it has worked. The writing takes about as long again."""
_MOST_BEHIND = 16
"""With more chains than this to save, it does not rest, lest their boundaries be evicted."""

log = logging.getLogger(__name__)


class _Piece(NamedTuple):
    name: str
    start: int
    end: int
    last: bool


class _Chain:
    def __init__(self, identity: str, namespace: str, encoding: Encoding, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._names = [hashlib.sha256(ascii((identity, namespace, encoding)).encode()).hexdigest()]
        self.wholes: list[_Piece] = []
        for end in range(PIECE, len(tokens) + 1, PIECE):
            self.wholes.append(self._piece(end - PIECE, end))
            self._names.append(self.wholes[-1].name)

    def last(self, end: int) -> _Piece:
        return self._piece(end // PIECE * PIECE, end)

    def _piece(self, start: int, end: int) -> _Piece:
        name = hashlib.sha256(self._names[start // PIECE].encode() + pack_tokens(self._tokens[start:end])).hexdigest()
        return _Piece(name, start, end, end - start < PIECE)


class _Unsaved(NamedTuple):
    tokens: Sequence[int]
    generation: Generation
    pages: int
    """Beyond those of the entry before it."""


class DiskTier:
    def __init__(self, engine: Engine, shelf: Shelf) -> None:
        self._engine, self._shelf = engine, shelf
        self._info, self._identity = engine.describe(), engine.state_identity()
        self._unsaved: deque[_Unsaved] = deque()
        self._saving: Iterator[Future[bool] | None] | None = None
        self._resting_until = 0.0

    @property
    def behind(self) -> bool:
        return bool(self._unsaved)

    def keep(self, tokens: Sequence[int], generation: Generation) -> None:
        if len(tokens) >= self._info.page_tokens:
            before = self._unsaved[-1].tokens if self._unsaved else ()
            new = len(tokens) - (len(before) if tokens[: len(before)] == before else 0)
            self._unsaved.append(_Unsaved(tokens, generation, new // self._info.page_tokens + 1))

    def spare(self, pages: int) -> None:
        if self._at_stake() > pages:
            while self._unsaved:
                self._advance(None)

    def work(self, idle: bool) -> None:
        """Save a little: at once if nothing else runs or the cache could soon lose it, and otherwise rarely."""
        began = time.perf_counter()
        room = self._info.pages - self._engine.memory().held
        if idle or began >= self._resting_until or 2 * self._at_stake() > room or len(self._unsaved) > _MOST_BEHIND:
            self._advance(0.005 if idle else 0)
            self._resting_until = 0 if idle else began + _REST * min(time.perf_counter() - began, 0.05)

    def fetch(self, tokens: Sequence[int], generation: Generation, cached: int) -> Move | None:
        encodings = taints_within(generation.cache_precision)
        chains = {encoding: self._longest(tokens, generation.namespace, encoding, cached) for encoding in encodings}
        encoding, chain = max(chains.items(), key=lambda item: item[1][-1].end if item[1] else 0)
        if not chain or chain[-1].end < cached + self._info.page_tokens:
            return None
        return self._restore(tokens[: chain[-1].end], generation.namespace, encoding, chain)

    def close(self) -> None:
        self.spare(0)
        self._shelf.close()

    def _at_stake(self) -> int:
        return sum(entry.pages for entry in self._unsaved)

    def _advance(self, patience: float | None) -> None:
        self._saving = self._saving or self._save(*self._unsaved[0][:2])
        try:
            if writing := next(self._saving):
                wait([writing], patience)
        except (StopIteration, StateError):
            self._unsaved.popleft()
            self._saving = None

    def _save(self, tokens: Sequence[int], generation: Generation) -> Generator[Future[bool] | None, None, None]:
        engine, encoding = self._engine, generation.cache_precision
        chain = _Chain(self._identity, generation.namespace, encoding, tokens)
        pieces = [*chain.wholes, chain.last(len(tokens))]
        names = [piece.name for piece in pieces]
        self._shelf.touch(names)
        if all(name in self._shelf for name in names) or not (held := hold(engine, tokens, generation)):
            return
        try:
            spans = [(held.sequence, piece.start, None if piece.last else piece.end, encoding) for piece in pieces]
            room = self._shelf.cap
            if self._info.boundaries and engine.space_export_size(held.sequence, 0, None, encoding) > room:
                return  # Without its boundary, it would be of no use.
            for name, span in zip(names, spans, strict=True):
                if (room := room - engine.space_export_size(*span)) < 0:
                    break
                if name not in self._shelf:
                    snapshot = yield from run_op(engine, engine.space_snapshot(*span), _SLICE_BYTES)
                    writing = self._shelf.write(name, snapshot or b"")
                    while not writing.done():
                        yield writing
                    if not writing.result():
                        break
            self._shelf.touch(names)
        finally:
            engine.sequence_free(held.sequence)

    def _restore(self, tokens: Sequence[int], namespace: str, encoding: Encoding, chain: Sequence[_Piece]) -> Move:
        engine = self._engine
        self._shelf.touch([piece.name for piece in chain])
        with suppress(StateError):
            sequence, length, complete = engine.sequence_create(tokens, namespace, encoding)
            try:
                read = 0
                for piece in chain:
                    if piece.end > length or (piece.last and not complete):
                        snapshot = self._shelf.read(piece.name)
                        yield from run_op(engine, engine.space_restore(sequence, snapshot), ARRIVAL_BYTES)
                        if (read := read + len(snapshot)) > ARRIVAL_BYTES:
                            read = 0
                            yield
            except StateError as error:
                if error.cause != Obstacle.NO_ROOM:
                    log.warning("A saved prefix is discarded, and will be computed again. %s", error)
                    self._shelf.discard(piece.name)
            else:
                engine.sequence_publish(sequence)
            finally:
                engine.sequence_free(sequence)

    def _longest(self, tokens: Sequence[int], namespace: str, encoding: Encoding, cached: int) -> list[_Piece]:
        chain = _Chain(self._identity, namespace, encoding, tokens)
        wholes = list(takewhile(lambda piece: piece.name in self._shelf, chain.wholes))
        reach = len(wholes) * PIECE
        for end in range(min(len(tokens), reach + PIECE - 1), cached if self._info.boundaries else reach, -1):
            if (last := chain.last(end)).name in self._shelf:
                return [*wholes[: end // PIECE], last]
        return [] if self._info.boundaries else wholes
