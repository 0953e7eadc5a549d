"""What guessing costs, measured as it runs. Times are shares of a step, since a machine's speed drifts."""


class Costs:
    """For batches of about one size."""

    _MEMORY = 0.98
    _DOUBT = 1.5
    """Rows cost more the more there are, so the next costs more than the mean of those measured."""

    def __init__(self, lanes: int) -> None:
        self._first_row_cost = 1 / (lanes + 24)
        self._rise = self._spread = 0.0
        self._last = (0, 0, 0.0)
        self.rate = 1.0
        """Tokens for each lane, in the time of one of the target's steps."""
        self.draft_step = 0.0
        """One step of the drafter. Zero at first, so that it is tried."""
        self.draft_chance = 0.75

    @property
    def row(self) -> float:
        """One more drafted row: the slope of time against rows, from neighbouring steps with the same lanes."""
        slope = (self._rise + 8 * self._first_row_cost) / (self._spread + 8)
        return max(slope * self._DOUBT, self._first_row_cost / 2)

    def record_step(self, lanes: int, drafts: int, tokens: int, seconds: float, drafting_seconds: float) -> None:
        last_lanes, last_drafts, last_seconds = self._last
        self._last = lanes, drafts, seconds
        self._rise *= self._MEMORY  # With no drafts to measure, it so drifts back to its first guess.
        self._spread *= self._MEMORY
        if lanes == last_lanes:
            change, most = 2 * (seconds - last_seconds) / (seconds + last_seconds), abs(drafts - last_drafts) / lanes
            self._rise += (drafts - last_drafts) * min(max(change, -most), most)
            self._spread += (drafts - last_drafts) ** 2
        self.rate += (tokens / lanes * seconds / (seconds + drafting_seconds) - self.rate) * (1 - self._MEMORY)
        self.draft_step *= 0.998  # A drafter that has been dropped is tried again now and then.

    def record_draft(self, seconds: float, chance: float) -> None:
        if step := self._last[2]:
            share = min(seconds / step, 2 * self.draft_step or 1.0)
            self.draft_step += (share - self.draft_step) * (0.1 if self.draft_step else 1)
        self.draft_chance += (chance - self.draft_chance) * 0.05
