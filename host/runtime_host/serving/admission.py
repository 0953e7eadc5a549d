"""Who gets a slot. No timer runs: every change is made during a call, since only a waiting client needs one."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from runtime_host.scheduler.priority import rank

from .ledger import QUEUED, RUNNING, Entry, Grant, Ledger

PATIENCE_MS = 30_000
"""A client that has been silent for this long, or for a shorter lease, is taken to be away."""
FORGETTING_MS = 86_400_000
"""After this much silence an entry leaves the queue, and this long after it expired a token leaves the ledger."""
MOST_ENTRIES = 4096
MOST_OWN_ENTRIES = 1024
"""Live, for one model: of all executions, and of one."""
ENTRIES_PER_MS = 16
"""Polls reuse a queue's order for a millisecond for each so many entries, or their cost would be its length squared."""


class Scene(NamedTuple):
    """What the server knows at the time of a call."""

    capacities: Mapping[str, int]
    """A model that is absent keeps the capacity that it last had, or else has one slot."""
    replies: Sequence[tuple[str, int]] = ()
    """The model of each inference request that is being answered, and when it began."""


class Standing(NamedTuple):
    entry: Entry
    position: int
    """In the queue, from 1."""


class Occupancy(NamedTuple):
    capacity: int
    running: list[Entry]
    queue: list[Entry]
    """In order: those that are present, and then those that are away."""
    present: int


def wall_ms() -> int:
    return time.time_ns() // 1_000_000


class Admission:
    """Make each call within `sitting`. An execution reaches only its own entries."""

    def __init__(self, ledger: Ledger, lease_ms: int, clock: Callable[[], int] = wall_ms) -> None:
        self._ledger, self._lease_ms, self._clock = ledger, lease_ms, clock
        self._patience = min(PATIENCE_MS, lease_ms)
        self._now = self._began = clock()
        self._heard: dict[tuple[str, str], int] = {}
        """Each live entry's last sign of life. Nobody could give one while the service was down, so a start is one."""
        self._scene = Scene({})
        self._places: dict[str, tuple[int, dict[tuple[str, str], int]]] = {}
        """For each model that has not changed since: when it was settled, and the places of those that were present."""
        self.occupancy: dict[str, Occupancy] = {}
        """Each model's, as of its latest call."""
        for model, capacity in ledger.capacities().items():
            running, queue = ([each for each in ledger.live(model) if each.state == s] for s in (RUNNING, QUEUED))
            self.occupancy[model] = Occupancy(capacity, running, queue, len(queue))

    @contextmanager
    def sitting(self, scene: Scene) -> Iterator[None]:
        """An exception undoes all that was done in it."""
        self._scene, self._now = scene, self._clock()
        with self._ledger.transaction():
            yield

    def request(self, new: Entry) -> Standing | None:
        """An id that is live gets its present state. One that has ended starts afresh. None if the queue is full."""
        if not ((old := self._ledger.entry(*new.key)) and old.live):
            live = self._ledger.live(new.model)
            if len(live) >= MOST_ENTRIES or sum(each.execution == new.execution for each in live) >= MOST_OWN_ENTRIES:
                self._settle(new.model)  # It may forget some, and so make room for a retry.
                return None
            self._put(new, enqueued=self._now)
        return self.status(*new.key)

    def status(self, execution: str, request_id: str) -> Standing | None:
        entry = self._ledger.entry(execution, request_id)
        if not (entry and entry.live):
            return entry and Standing(entry, 0)
        if not entry.collected:
            self._heard[entry.key] = self._now
        settled, places = self._places.get(entry.model, (0, {}))
        if not (entry.key in places and 0 <= self._now - settled < len(places) // ENTRIES_PER_MS):
            self._settle(entry.model)
            entry, (_, places) = self._ledger.entry(*entry.key) or entry, self._places[entry.model]
        if entry.state == RUNNING and not entry.collected:
            entry = self._put(entry, collected=True, expires=self._now + self._lease_ms)
            del self._heard[entry.key]
        return Standing(entry, places.get(entry.key, 0))

    def renew(self, held: Entry) -> Entry:
        """It is never too late while the slot has not gone to another."""
        return self._put(held, expires=self._now + self._lease_ms)

    def release(self, held: Entry, state: str) -> Entry:
        ended = self._put(held, state=state)
        self._settle(held.model)
        return ended

    def cancel(self, execution: str, request_id: str) -> str:
        entry = self._ledger.entry(execution, request_id)
        if not (entry and entry.live):
            return "not_found"
        if entry.state == RUNNING:
            return "running"
        self._put(entry, state="CANCELLED")
        self._settle(entry.model)
        return "cancelled"

    def survey(self) -> dict[str, Occupancy]:
        return {model: self._settle(model) for model in sorted({*self._ledger.capacities(), *self._scene.capacities})}

    def issue(self, execution: str, target: str | None, lifetime_ms: int) -> tuple[str, Grant]:
        token, grant = (
            f"sched_{uuid.uuid4()}",
            Grant(f"token_{uuid.uuid4()}", execution, target, self._now + lifetime_ms),
        )
        self._ledger.drop_tokens(self._now - FORGETTING_MS)
        self._ledger.add_token(token, grant)
        return token, grant

    def execution(self, token: str) -> str | None:
        grant = self._ledger.grant(token)
        return grant.execution if grant and grant.expires > self._now else None

    def revoke(self, token_id: str) -> Grant | None:
        """An execution that is left with no valid token gives up its slots and its places."""
        grant = self._ledger.drop_token(token_id)
        if grant and not any(g.execution == grant.execution and g.expires > self._now for g in self._ledger.grants()):
            for model in self._ledger.capacities():
                for entry in self._ledger.live(model):
                    if entry.execution == grant.execution:
                        self._put(entry, state="INTERRUPTED" if entry.collected else "CANCELLED")
                self._settle(model)
        return grant

    def _settle(self, model: str) -> Occupancy:
        """Give the free slots to the most urgent clients that are present, and then those of holders that are gone."""
        known = self._ledger.capacities().get(model)
        if (capacity := self._scene.capacities.get(model, known or 1)) != known:
            self._ledger.set_capacity(model, capacity)
        running, present, away = [], [], []
        for entry in self._ledger.live(model):
            if entry.state == RUNNING:
                running.append(entry)
            elif self._silence(entry) < self._patience:
                present.append(entry)
            elif self._silence(entry) < FORGETTING_MS:
                away.append(entry)
            else:
                self._put(entry, state="INTERRUPTED")
        present.sort(key=self._urgency)
        gone = sorted(filter(self._is_gone, running), key=lambda entry: entry.expires)
        while gone and present and len(running) + len(present) > capacity:
            running.remove(entry := gone.pop(0))
            if entry.collected:
                self._put(entry, state="INTERRUPTED")
            else:  # It never knew of the lease, so it keeps its place.
                away.append(self._put(entry, state=QUEUED, slot=None, lease=None))
        taken = {entry.slot for entry in running}
        free = (slot for slot in count() if slot not in taken)
        while present and len(running) < capacity:
            terms = {"lease": f"inflease_{uuid.uuid4()}", "acquired": self._now, "expires": self._now + self._lease_ms}
            running.append(self._put(present.pop(0), state=RUNNING, slot=next(free), **terms))
        self._places[model] = self._now, {entry.key: place for place, entry in enumerate(present, 1)}
        self.occupancy[model] = Occupancy(capacity, running, present + sorted(away, key=self._urgency), len(present))
        return self.occupancy[model]

    def _is_gone(self, holder: Entry) -> bool:
        """A holder that never renews is silent while it generates, and inference requests name no lease.

        So any reply that began during the lease may be the holder's, and counts as a sign of life.
        """
        if holder.collected:
            starts = (began for model, began in self._scene.replies if model == holder.model)
            if any(holder.acquired <= began < holder.expires for began in starts):
                self._heard[holder.key] = self._now
            if holder.expires > self._now:
                return False
        return self._silence(holder) >= self._patience

    def _silence(self, entry: Entry) -> int:
        return self._now - self._heard.get(entry.key, self._began)

    def _urgency(self, entry: Entry) -> tuple[object, ...]:
        return *rank(entry.priority, entry.enqueued, self._now), entry.id, entry.execution

    def _put(self, entry: Entry, **changes: Any) -> Entry:
        self._ledger.put(entry := entry._replace(**changes))
        self._places.pop(entry.model, None)
        if not entry.live:
            self._heard.pop(entry.key, None)
        return entry
