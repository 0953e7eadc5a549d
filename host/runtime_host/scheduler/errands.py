"""The queue of errands, and those that are open in the Engine."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from runtime_host.spec import Engine, HostError, Outcome

from .priority import AGED_SHARE, rank


class Errand(NamedTuple):
    """A call of `hook(id, argument)`. The most urgent gets a tick's work first, so a large job should be several."""

    id: int
    hook: str
    argument: object
    priority: int = 0


class Errands:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._most = engine, engine.describe().max_lanes
        self.waiting: dict[int, Errand] = {}
        self.open: dict[int, Errand] = {}
        self._since: dict[int, int] = {}
        self._plans = count(1)
        self._outcomes: list[Outcome] = []

    def submit(self, errand: Errand, now: int) -> None:
        self.waiting[errand.id], self._since[errand.id] = errand, now

    def cancel(self, errand: int) -> bool:
        """Whether it was open, so that the Engine must be told."""
        self._since.pop(errand, None)
        self.waiting.pop(errand, None)
        return self.open.pop(errand, None) is not None

    def plan(self, now: int) -> list[int]:
        """Open as many as there are lanes. Returns those that are open, the most urgent first."""

        def urgency(errand: Errand) -> tuple[float, int]:
            since = self._since[errand.id]
            return rank(errand.priority, since, now if aging else since)

        aging, room = next(self._plans) % AGED_SHARE == 0, self._most - len(self.open)
        for errand in sorted(self.waiting.values(), key=urgency)[:room] if room else ():
            try:
                getattr(self._engine, errand.hook)(errand.id, errand.argument)
                self.open[errand.id] = self.waiting.pop(errand.id)
            except HostError as error:
                self._end(Outcome(errand.id, error))
        return [errand.id for errand in sorted(self.open.values(), key=urgency)]

    def finish(self, ended: Sequence[Outcome]) -> list[Outcome]:
        """All that have ended since the last tick."""
        for outcome in ended:
            self._end(outcome)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _end(self, outcome: Outcome) -> None:
        self.cancel(outcome.errand)
        self._outcomes.append(outcome)
