"""Decides what to draft. A guess is run only if its chance of saving a step is worth more than it costs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from ..lane import Lane
from .costs import Costs, Meter
from .drafter import Drafter
from .guess import Guess, Odds
from .lookup import look_up, spell

MOST_DRAFTS = 11
_SHORT_PROMPT, _ROWS_PER_TOKEN = 512, 6
"""A draft model reads a short prompt at once. A drafted token saves about the time to read this many rows."""


@dataclass(slots=True, eq=False)
class _Chain:
    """One lane's guesses for this step."""

    lane: Lane
    known: int
    limit: int
    drafts: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    """Those drafted, then perhaps one that was not worth a row. Checking it is free."""
    chance: float = 1.0
    """That all the drafts are right."""

    @property
    def open(self) -> bool:
        return len(self.guesses) == len(self.drafts) < self.limit

    def offer(self, guess: Guess, chance: float, bar: float) -> None:
        self.guesses.append(guess)
        guide = self.lane.guide
        if self.chance * chance > bar and (not guide or guide.worth_drafting([*self.drafts, guess.token])):
            self.chance *= chance
            self.drafts.append(guess.token)
            self.add_forced()

    def add_forced(self) -> None:
        for token in self.lane.forced_after(self.drafts, self.limit) if self.lane.guide else ():
            self.guesses.append(Guess(token, "forced", 1.0))
            self.drafts.append(token)


class Speculator:
    """Prompt lookup, and a drafter if there is one for where lookup is unsure."""

    def __init__(self, name: str, drafter: Drafter | None = None) -> None:
        self.name, self._drafter, self._odds = name, drafter, Odds()
        self._meter = Meter()
        self._chains: list[_Chain] = []
        self._began = self._proposed = 0.0

    def propose(self, lanes: Sequence[Lane], rows: int) -> list[list[int]]:
        """Each lane's drafts, within `rows` rows in all. Call `observe` once they have run."""
        self._began, costs = perf_counter(), self._meter.costs(len(lanes))
        share, bar = rows // len(lanes), 1.0 if self._meter.stale else costs.tokens_for(costs.row, len(lanes))
        self._chains = chains = []
        for lane in lanes:
            lane.spelling += spell(lane.tokens[len(lane.spelling) :])
            chains.append(_Chain(lane, len(lane.tokens), min(MOST_DRAFTS, share - 1, lane.end - len(lane.tokens) - 1)))
            chains[-1].add_forced()
        if self._drafter:
            self._draft(self._drafter, costs, bar, share)
        for chain in chains if bar < 1 else ():
            self._look_up(chain, bar, 0.0)
        self._proposed = perf_counter()
        return [chain.drafts for chain in chains]

    def observe(self, steps: int) -> None:
        """Several steps may have run, if nothing was drafted."""
        drafts = tokens = 0
        for chain in self._chains:
            drawn = chain.lane.tokens[chain.known :]
            drafts, tokens = drafts + len(chain.drafts), tokens + len(drawn)
            for guess, token in zip(chain.guesses, drawn, strict=False):
                self._odds.record(guess, guess.token == token)
        lanes, self._chains = len(self._chains), []
        seconds = (perf_counter() - self._proposed) / steps
        self._meter.record_step(lanes, drafts, tokens // steps, seconds, self._proposed - self._began)

    def _look_up(self, chain: _Chain, bar: float, sure: float) -> None:
        """Extend a chain for as long as lookup has guesses whose own chance is at least `sure`."""
        while chain.open and (guess := look_up(chain.lane.spelling + spell(chain.drafts))):
            if (chance := self._odds.chance(guess)) < sure:
                return
            chain.offer(guess, chance, bar)

    def _draft(self, drafter: Drafter, costs: Costs, bar: float, share: int) -> None:
        price = costs.tokens_for(costs.draft_step, len(self._chains))
        reached: dict[Lane, int] = {}
        chains = [chain for chain in self._chains if chain.known + chain.limit <= drafter.context]
        while len(chains) * (costs.draft_chance - bar) > price:
            for chain in chains:  # Lookup is free, so it wins even where it is somewhat less sure.
                self._look_up(chain, bar, costs.draft_chance - price / len(self._chains))
            chains = [chain for chain in chains if chain.open and chain.chance * costs.draft_chance > bar]
            if sum(chain.chance * costs.draft_chance - bar for chain in chains) <= price:
                return
            if not reached:
                behind = [chain for chain in chains if chain.known + chain.limit - drafter.position(chain.lane) > share]
                if lane := next((chain.lane for chain in behind if _repays(drafter, chain.lane)), None):
                    drafter.catch_up(lane)
                if not (chains := [chain for chain in chains if chain not in behind]):
                    return
            began = perf_counter()
            guesses = drafter.guess([(chain.lane, reached.get(chain.lane, 0), chain.drafts) for chain in chains])
            chances = [self._odds.chance(guess) for guess in guesses]
            self._meter.record_draft(len(self._chains), perf_counter() - began, sum(chances) / len(chances))
            for chain, guess, chance in zip(chains, guesses, chances, strict=True):
                reached[chain.lane] = chain.known + len(chain.drafts)
                chain.offer(guess, chance, bar)


def _repays(drafter: Drafter, lane: Lane) -> bool:
    """Whether catching up should pay for itself, if the reply goes on for as long again as it has."""
    ahead = min(len(lane.tokens) - lane.reply_start, lane.end - len(lane.tokens))
    return lane.position - drafter.position(lane) <= _SHORT_PROMPT + _ROWS_PER_TOKEN * ahead
