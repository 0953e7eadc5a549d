"""What guessing costs, measured as it runs. The unit is a step with no drafts, since a machine's speed drifts."""

_FRESH_STEPS = 32
"""After this many steps with drafts, one goes without, to measure the unit again."""


class Costs:
    """For batches of about one size."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._extra_time = self._extra_rows = 0.0
        self.rate = 1.0
        """Tokens for each lane, in a unit of time."""
        self.draft_step = 0.3
        """One step of the drafter."""
        self.draft_chance = 0.75

    @property
    def row(self) -> float:
        """The mean cost of a drafted row. If every draft is worth that, they are worth their cost together."""
        first, weight = 1 / (self._lanes + 16), 4 * self._lanes + 16
        return max((self._extra_time + first * weight) / (self._extra_rows + weight), first / 2)

    def tokens_for(self, time: float, lanes: int) -> float:
        """How many tokens must be won to make some time worth spending.

        The margin grows with the batch, since one lane's gain does not end the others, and leaves the batch less full.
        """
        return time * self.rate * lanes * (1 + 0.08 * min(lanes, 16))

    def record_rows(self, drafts: int, time: float) -> None:
        self._extra_time += min(max(time - 1, -0.2), 0.5 + drafts / self._lanes)  # A stall is no cost of the rows.
        self._extra_rows += drafts

    def record_step(self, rate: float, time: float) -> None:
        """All that was measured fades, so what has been dropped is tried again now and then."""
        self.rate += (rate - self.rate * min(time, 8)) * 0.02
        self._extra_time *= 0.997
        self._extra_rows *= 0.997
        self.draft_step *= 0.999

    def record_draft(self, time: float, chance: float) -> None:
        self.draft_step += (min(time, 2 * self.draft_step + 0.2) - self.draft_step) * 0.1
        self.draft_chance += (chance - self.draft_chance) * 0.05


class Meter:
    """Turns seconds into units, and keeps the Costs of each size of batch."""

    def __init__(self) -> None:
        self._costs: dict[int, Costs] = {}
        self._unit, self._unit_lanes, self._age = 0.0, 0, _FRESH_STEPS

    @property
    def stale(self) -> bool:
        return self._age >= _FRESH_STEPS

    def costs(self, lanes: int) -> Costs:
        size = 1 << lanes.bit_length() - 1
        if size not in self._costs:
            self._costs[size] = Costs(size)
        return self._costs[size]

    def record_step(self, lanes: int, drafts: int, tokens: int, seconds: float, drafting_seconds: float) -> None:
        self._age += 1 if lanes == self._unit_lanes else 8
        if not drafts:
            self._unit, self._unit_lanes, self._age = seconds, lanes, 0
        if lanes == self._unit_lanes:
            if drafts:
                self.costs(lanes).record_rows(drafts, seconds / self._unit)
            self.costs(lanes).record_step(tokens / lanes, (seconds + drafting_seconds) / self._unit)

    def record_draft(self, lanes: int, seconds: float, chance: float) -> None:
        if lanes == self._unit_lanes:
            self.costs(lanes).record_draft(seconds / self._unit, chance)
