"""A guessed token, and what experience says of its chance."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple


class Guess(NamedTuple):
    token: int
    kind: Hashable
    """Guesses of one kind are taken to be equally good."""
    prior: float
    """The chance to assume until the kind has a record."""


class Odds:
    """How often each kind of guess has been right lately."""

    _PRIOR_WEIGHT, _MEMORY = 4, 0.99

    def __init__(self) -> None:
        self._records: dict[Hashable, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))

    def chance(self, guess: Guess) -> float:
        hits, tries = self._records[guess.kind]
        return (hits + guess.prior * self._PRIOR_WEIGHT) / (tries + self._PRIOR_WEIGHT)

    def record(self, guess: Guess, right: bool) -> None:
        hits, tries = self._records[guess.kind]
        self._records[guess.kind] = hits * self._MEMORY + right, tries * self._MEMORY + 1
