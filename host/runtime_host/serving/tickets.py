"""The work that a worker has been given and has not finished, kept so that another can finish it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runtime_host.scheduler import Errand, Job
from runtime_host.spec import Finish

from .wire import Call, Compile, Progress, Unavailable

SUSPECT_DEATHS, GUILTY_DEATHS = 2, 4
"""Work that has seen two workers die runs alone, and fails if two more do."""
CLEARING_TOKENS = 16
"""A reply that gets this much further was not the cause."""

Listener = Callable[[Progress], None]


@dataclass(slots=True, eq=False)
class Ticket:
    work: Job | Errand | Compile | Call
    """A Job keeps its grammar alive."""
    owner: Listener | asyncio.Future[Any]
    arrived: float = field(default_factory=time.monotonic)
    sent: bool = False
    started: bool = False
    reply: list[int] = field(default_factory=list)
    scored: int = 0
    cached: int | None = None
    deaths: int = 0
    _clear_at: int = 0

    @property
    def priority(self) -> int:
        return getattr(self.work, "priority", 0)

    @property
    def suspect(self) -> bool:
        return self.deaths >= SUSPECT_DEATHS

    @property
    def visible(self) -> bool:
        """Whether its owner has had any of its results."""
        return bool(self.reply or self.scored)

    def remaining(self) -> Job | Errand | Compile | Call:
        work = self.work
        return work._replace(reply=self.reply, scored=self.scored) if isinstance(work, Job) and self.visible else work

    def advance(self, progress: Progress) -> None:
        job_id, tokens, scores, cached, finish, error = progress
        self.reply += [token for token, _, _ in tokens]
        self.scored += len(scores)
        self.cached = cached if self.cached is None else self.cached
        if len(self.reply) >= self._clear_at:
            self.deaths = 0
        assert callable(self.owner)
        self.owner((job_id, tokens, scores, self.cached, finish, error))

    def settle(self, outcome: object) -> None:
        """End it with a result, or an exception."""
        if not isinstance(self.owner, asyncio.Future):
            assert isinstance(outcome, Unavailable)
            self.owner((self.work.id, [], [], self.cached or 0, Finish.ERROR, outcome))
        elif not self.owner.done():
            self.owner.set_exception(outcome) if isinstance(outcome, Exception) else self.owner.set_result(outcome)

    def bereave(self, exact: bool) -> Unavailable | None:
        """Note the death of its worker. Returns why it cannot go on, if it cannot."""
        if self.sent:
            self.sent, self.deaths, self._clear_at = False, self.deaths + 1, len(self.reply) + CLEARING_TOKENS
        if self.deaths >= GUILTY_DEATHS:
            return Unavailable("The model's worker died each time that it ran this request.", "worker_crashed", 500)
        if self.visible and not exact:
            return Unavailable("The model's worker died, and its backend cannot resume a reply exactly.", "worker_died")
        return None
