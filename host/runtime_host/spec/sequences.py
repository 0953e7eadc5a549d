"""The Engine's hooks for state outside lanes, which it needs only with the capability "state".

A *sequence* is a handle on the state of some tokens in every space, which is pinned until it is freed or adopted.
Paged spaces can be cut at any token. Rings and recurrent spaces hold only a sequence's end, so they can be taken up
again only at a *boundary*, where they were kept. A sequence that lacks them is *incomplete*, and cannot seed a lane.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from .errors import Declined
from .hooks import hookspec
from .state import Encoding
from .weights import Floats

SPARE_SEQUENCES = 4
"""How many sequences an Engine can keep beside a full set of lanes, not counting those that are demoted."""


class Obstacle(StrEnum):
    UNKNOWN_HANDLE = "unknown_handle"
    BUSY = "busy"
    """The sequence has an op in flight, or is not where the hook needs it: in the pool, or demoted."""
    OUT_OF_BOUNDARY = "out_of_boundary"
    NO_ROOM = "no_room"
    BAD_SNAPSHOT = "bad_snapshot"
    """It is torn, corrupt, of another version, or made from another model, namespace, prefix or precision."""


class StateError(Declined):
    """Its cause is an Obstacle."""


class Seed(NamedTuple):
    """A single-use lease on a cached prefix. It has nothing to do with the sampling seed."""

    handle: int
    length: int
    overlap: int = 0
    """How long it could have been, had a boundary been kept there."""


class Held(NamedTuple):
    sequence: int
    length: int
    complete: bool


class OpState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class OpStatus(NamedTuple):
    state: OpState
    snapshot: bytes | None = None
    error: StateError | None = None


class StateHooks(Protocol):
    @hookspec(firstresult=True)
    def state_identity(self) -> str:
        """Names the weights, the architecture and the arithmetic. A snapshot is valid only under the same name."""

    @hookspec(firstresult=True)
    def sequence_create(self, tokens: Sequence[int], namespace: str, taint: Encoding) -> Held:
        """A sequence of as much of `tokens` as the paged spaces have cached with just this taint, perhaps none."""

    @hookspec(firstresult=True)
    def sequence_fork(self, lane: int) -> Held:
        """A sequence of the tokens that a lane has run. The two share every page that neither writes to."""

    @hookspec(firstresult=True)
    def sequence_publish(self, sequence: int) -> None:
        """Cache its last page and its boundary. Its whole pages are in the cache already."""

    @hookspec(firstresult=True)
    def sequence_free(self, sequence: int) -> None:
        """Cancel its op, and let go of it. One that is gone already is no error."""

    @hookspec(firstresult=True)
    def seed_adopt(self, sequence: int) -> Seed:
        """Turn a complete sequence into a lease, which uses it up."""

    @hookspec(firstresult=True)
    def unpublish(self, tokens: Sequence[int], namespace: str) -> None:
        """Drop what is cached of `tokens`, from their end back to where it is pinned or another entry branches off."""

    @hookspec(firstresult=True)
    def cache_evict(self, most_pages: int, protected_pages: int) -> int:
        """Evict the least recently used pages, but leave `protected_pages` cached. Returns how many went."""

    @hookspec(firstresult=True)
    def space_trim(self, sequence: int, length: int) -> None:
        """Shorten it to a complete sequence: to any length, or to a cached boundary where the model needs one."""

    @hookspec(firstresult=True)
    def space_export_size(self, sequence: int, start: int, end: int | None, encoding: Encoding) -> int:
        """The bytes that `space_snapshot` would give."""

    @hookspec(firstresult=True)
    def space_snapshot(self, sequence: int, start: int, end: int | None, encoding: Encoding) -> int:
        """Start an op that exports whole pages from `start` to `end`; or with None, the rest and the boundary."""

    @hookspec(firstresult=True)
    def space_restore(self, sequence: int, snapshot: bytes) -> int:
        """Start an op that extends a sequence with a snapshot. If it stops early, the sequence is a prefix of that."""

    @hookspec(firstresult=True)
    def space_demote(self, sequence: int, encoding: Encoding) -> int:
        """Start an op that moves a complete sequence out of the pool, to the host's memory. It may taint it."""

    @hookspec(firstresult=True)
    def space_promote(self, sequence: int) -> int:
        """Start an op that moves a demoted sequence back."""

    @hookspec(firstresult=True)
    def pump(self, most_bytes: int) -> None:
        """Advance the ops in flight, the oldest first, by about this much copying. Nothing else advances them."""

    @hookspec(firstresult=True)
    def op_poll(self, op: int) -> OpStatus:
        """An op that has ended is reported once, and then forgotten."""

    @hookspec(firstresult=True)
    def op_cancel(self, op: int) -> None:
        """Stop an op now. One that has ended is no error."""

    @hookspec(firstresult=True)
    def forward_stage(self, tokens: Sequence[int], start: int, end: int | None, hidden: Floats | None) -> Floats | int:
        """Run a range of layers on a new sequence, from the residual stream `hidden` unless `start` is 0.

        Returns the stream as it enters layer `end`, with a row for each token; or with None, the likeliest next token.
        """
