"""The Engine's hooks for seeds, sequences and the ops that move them. The Executor adds the ticks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from runtime_host.spec import (
    ENCODINGS,
    PAGE_TOKENS,
    SEED_LEASE_TICKS,
    Encoding,
    Held,
    Memory,
    Obstacle,
    OpState,
    OpStatus,
    Seed,
    StateError,
    available_bytes,
    hookimpl,
    taints_within,
)

from . import snapshots
from .lane import Lane, Lease
from .pages import Scope
from .snapshots import Part, Work
from .spaces import Found, Spaces
from .state import State


class _Demoted(NamedTuple):
    tokens: Sequence[int]
    scope: Scope
    part: Part
    contents: bytes


@dataclass
class _Op:
    sequence: int
    work: Work[bytes | None]
    state: OpState = OpState.PENDING


class Keeper:
    def __init__(self, spaces: Spaces, identity: Callable[[], str]) -> None:
        self._spaces, self._pool, self._identity = spaces, spaces.pool, identity
        self._lanes: dict[int, Lane] = {}
        self._leases: dict[int, Lease] = {}
        self._sequences: dict[int, State | _Demoted] = {}
        self._ops: dict[int, _Op] = {}
        self._ended: dict[int, OpStatus] = {}
        self._handles: Iterator[int] = count(1)
        self._ticks = 0

    @hookimpl
    def memory(self) -> Memory:
        return self._pool.memory()

    @hookimpl
    def space_match(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> int:
        return self._best(tokens, namespace, precision)[1].length

    @hookimpl
    def seed_acquire(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> Seed:
        scope, found = self._best(tokens, namespace, precision)
        state = None
        while found.length and not state:
            try:
                state = self._share(tokens[: found.length], scope, found)
            except StateError:  # Whole pages need no copy.
                found = self._spaces.find(tokens[: (found.length - 1) // PAGE_TOKENS * PAGE_TOKENS], scope)
        return self._lease(state, namespace)._replace(overlap=found.overlap)

    @hookimpl
    def seed_adopt(self, sequence: int) -> Seed:
        state = self._resident(sequence, complete=True)
        del self._sequences[sequence]
        return self._lease(state, state.scope.namespace)

    @hookimpl
    def seed_release(self, handle: int) -> None:
        if (lease := self._leases.pop(handle, None)) and lease.state:
            lease.state.close()

    @hookimpl
    def state_identity(self) -> str:
        return self._identity()

    @hookimpl
    def sequence_create(self, tokens: Sequence[int], namespace: str, taint: Encoding) -> Held:
        return self._hold(self._cached(tokens, Scope(namespace, taint)))

    @hookimpl
    def sequence_fork(self, lane: int) -> Held:
        if lane not in self._lanes:
            raise StateError(Obstacle.UNKNOWN_HANDLE, f"There is no lane {lane}.")
        return self._hold(self._lanes[lane].state.fork())

    @hookimpl
    def sequence_publish(self, sequence: int) -> None:
        self._resident(sequence).publish()

    @hookimpl
    def sequence_free(self, sequence: int) -> None:
        for handle in [handle for handle, op in self._ops.items() if op.sequence == sequence]:
            self.op_cancel(handle)
        if isinstance(state := self._sequences.pop(sequence, None), State):
            state.close()

    @hookimpl
    def unpublish(self, tokens: Sequence[int], namespace: str) -> None:
        for taint in ENCODINGS:
            self._spaces.forget(tokens, Scope(namespace, taint))

    @hookimpl
    def cache_evict(self, most_pages: int, protected_pages: int) -> int:
        pages = max(0, min(most_pages, self._pool.memory().cached - max(0, protected_pages)))
        for _ in range(pages):
            self._pool.evict_oldest()
        return pages

    @hookimpl
    def space_trim(self, sequence: int, length: int) -> None:
        state = self._resident(sequence)
        if length == state.position and state.complete:
            return
        if not 0 <= length <= state.position:
            raise StateError(Obstacle.OUT_OF_BOUNDARY, f"The sequence has {state.position} tokens, not {length}.")
        boundary = self._spaces.boundary_at(length, state.tokens, state.pages, state.scope)
        if self._spaces.tails and length and not boundary:
            raise StateError(Obstacle.OUT_OF_BOUNDARY, f"The sequence has no boundary at {length}.")
        tails = boundary.tails if boundary else ()
        self._sequences[sequence] = State(self._spaces, state.scope, state.tokens[:length], state.pages, tails)
        state.close()

    @hookimpl
    def space_export_size(self, sequence: int, start: int, end: int | None, encoding: Encoding) -> int:
        return snapshots.snapshot_size(*self._part(sequence, start, end, encoding))

    @hookimpl
    def space_snapshot(self, sequence: int, start: int, end: int | None, encoding: Encoding) -> int:
        return self._start(sequence, snapshots.snapshot(*self._part(sequence, start, end, encoding), self._identity()))

    @hookimpl
    def space_restore(self, sequence: int, snapshot: bytes) -> int:
        return self._start(sequence, snapshots.restore(self._resident(sequence), snapshot, self._identity()))

    @hookimpl
    def space_demote(self, sequence: int, encoding: Encoding) -> int:
        state, part = self._part(sequence, 0, None, encoding)
        if 4 * snapshots.pages_size(state, part) > available_bytes():
            raise StateError(Obstacle.NO_ROOM, "The host has too little free memory.")

        def demote() -> Work[None]:
            contents = b"".join((yield from snapshots.read_pages(state, part)))
            scope = state.scope._replace(taint=max(state.scope.taint, encoding, key=ENCODINGS.index))
            self._sequences[sequence] = _Demoted(state.tokens[: state.position], scope, part, contents)
            state.close()

        return self._start(sequence, demote())

    @hookimpl
    def space_promote(self, sequence: int) -> int:
        demoted = self._idle(sequence)
        if not isinstance(demoted, _Demoted):
            raise StateError(Obstacle.BUSY, f"Sequence {sequence} is not demoted.")

        def promote() -> Work[None]:
            state = self._cached(demoted.tokens, demoted.scope)
            try:
                yield from snapshots.write_pages(state, demoted.part, demoted.tokens, memoryview(demoted.contents))
            except BaseException:
                state.close()
                raise
            self._sequences[sequence] = state

        return self._start(sequence, promote())

    @hookimpl
    def pump(self, most_bytes: int) -> None:
        while self._ops and most_bytes > 0:
            handle, op = next(iter(self._ops.items()))
            op.state = OpState.RUNNING
            try:
                most_bytes -= next(op.work)
            except StopIteration as end:
                self._end(handle, OpStatus(OpState.DONE, end.value))
            except StateError as error:
                self._end(handle, OpStatus(OpState.FAILED, error=error))

    @hookimpl
    def op_poll(self, op: int) -> OpStatus:
        if op not in self._ops and op not in self._ended:
            raise StateError(Obstacle.UNKNOWN_HANDLE, f"There is no op {op}.")
        return self._ended.pop(op, None) or OpStatus(self._ops[op].state)

    @hookimpl
    def op_cancel(self, op: int) -> None:
        if op in self._ops:
            self._end(op, OpStatus(OpState.CANCELLED))

    def _count_tick(self) -> None:
        self._ticks += 1
        for handle in [handle for handle, lease in self._leases.items() if lease.last_tick <= self._ticks]:
            self.seed_release(handle)

    def _best(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> tuple[Scope, Found]:
        """Of equal matches, the least tainted."""
        scopes = [Scope(namespace, taint) for taint in taints_within(precision)]
        return max(((scope, self._spaces.find(tokens, scope)) for scope in scopes), key=lambda each: each[1].length)

    def _share(self, tokens: Sequence[int], scope: Scope, found: Found) -> State:
        boundary = found.boundary if found.length == len(tokens) else None
        if boundary:
            self._spaces.touch(boundary)
        return State(self._spaces, scope, tokens, found.pages, boundary.tails if boundary else ())

    def _cached(self, tokens: Sequence[int], scope: Scope) -> State:
        found = self._spaces.find(tokens, scope)
        with suppress(StateError):
            return self._share(tokens[: found.overlap], scope, found)
        return self._share(tokens[: found.overlap // PAGE_TOKENS * PAGE_TOKENS], scope, found)

    def _lease(self, state: State | None, namespace: str) -> Seed:
        handle = next(self._handles)
        self._leases[handle] = Lease(state, namespace, self._ticks + SEED_LEASE_TICKS)
        return Seed(handle, state.position if state else 0)

    def _hold(self, state: State) -> Held:
        handle = next(self._handles)
        self._sequences[handle] = state
        return Held(handle, state.position, state.complete)

    def _idle(self, sequence: int) -> State | _Demoted:
        if sequence not in self._sequences:
            raise StateError(Obstacle.UNKNOWN_HANDLE, f"There is no sequence {sequence}.")
        if any(op.sequence == sequence for op in self._ops.values()):
            raise StateError(Obstacle.BUSY, f"Sequence {sequence} has an op in flight.")
        return self._sequences[sequence]

    def _resident(self, sequence: int, complete: bool = False) -> State:
        state = self._idle(sequence)
        if not isinstance(state, State):
            raise StateError(Obstacle.BUSY, f"Sequence {sequence} is demoted.")
        if complete and not state.complete:
            raise StateError(Obstacle.OUT_OF_BOUNDARY, f"Sequence {sequence} does not end at a boundary.")
        return state

    def _part(self, sequence: int, start: int, end: int | None, encoding: Encoding) -> tuple[State, Part]:
        state = self._resident(sequence, complete=end is None)
        part = Part(start, state.position if end is None else end, end is None, encoding)
        if not 0 <= start <= part.end <= state.position or start % PAGE_TOKENS or (end or 0) % PAGE_TOKENS:
            raise StateError(Obstacle.OUT_OF_BOUNDARY, f"{start} to {end} are not whole pages of the sequence.")
        return state, part

    def _start(self, sequence: int, work: Work[bytes | None]) -> int:
        handle = next(self._handles)
        self._ops[handle] = _Op(sequence, work)
        return handle

    def _end(self, handle: int, status: OpStatus) -> None:
        self._ops.pop(handle).work.close()
        self._ended[handle] = status
