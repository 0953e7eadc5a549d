"""Guesses from a cheaper model. It draws with the lane's own noise, so it agrees wherever its odds are close."""

import math
from collections.abc import Sequence

from runtime_host.spec import PAGE_TOKENS, Batch, Draw, Program, Segment, pages_for

from ..lane import Lane
from .guess import Guess

_GRADES = 8
"""Guesses are of one kind if the model's own probability falls in the same one of this many ranges."""


class Drafter:
    """Its state lives under the lane's own page numbers, so it is cached and freed along with them.

    With spaces of its own, it first catches up on whatever those pages hold that it has not seen. With the target's
    spaces, it reads the target's state, and writes only past the lane's position, where the target will write again.
    """

    def __init__(self, program: Program, own_spaces: Sequence[str], most_rows: int, context: int) -> None:
        self.context = context
        self._program, self._spaces, self._most_rows = program, own_spaces, most_rows

    def position(self, lane: Lane) -> int:
        """Where its state for the lane ends."""
        if self._spaces:
            for index, page in enumerate(lane.state.pages):
                if page.drafted < PAGE_TOKENS:
                    return min(index * PAGE_TOKENS + page.drafted, lane.position)
        return lane.position

    def catch_up(self, lane: Lane) -> None:
        """Run one batch of the tokens that it has not seen."""
        start = self.position(lane)
        tokens = lane.tokens[start : min(lane.position, start + self._most_rows)]
        self._program(Batch([self._segment(lane, start, len(tokens))], tokens))

    def guess(self, requests: Sequence[tuple[Lane, int, Sequence[int]]]) -> list[Guess]:
        """For each (lane, where its state ends, drafts so far), the token after those drafts."""
        segments: list[Segment] = []
        tokens: list[int] = []
        picks: list[int] = []
        draws: list[Draw] = []
        for lane, start, drafts in requests:
            start = max(start, self.position(lane))  # Another lane may just have covered a page that they share.
            rows = [*lane.tokens[start:], *drafts[max(0, start - len(lane.tokens)) :]]
            segments.append(self._segment(lane, start, len(rows)))
            tokens += rows
            picks.append(len(tokens) - 1)
            draws.append(lane.draw_after(drafts, alternatives=0))
        drawn = self._program(Batch(segments, tokens, picks, draws)).drawn
        grades = [int(math.exp(result.logprob or 0.0) * _GRADES) for result in drawn]
        return [Guess(max(d.token, 0), g, 0.6 + 0.35 * g / _GRADES) for d, g in zip(drawn, grades, strict=True)]

    def _segment(self, lane: Lane, start: int, rows: int) -> Segment:
        if not self._spaces:
            return lane.state.segment(start, 0, rows)
        extent, known = lane.state.extent(start + rows), min(start + rows, len(lane.tokens))
        for index in range(start // PAGE_TOKENS, pages_for(known)):
            page = lane.state.pages[index]
            page.drafted = max(page.drafted, min(known - index * PAGE_TOKENS, PAGE_TOKENS))
        return Segment(start, rows, dict.fromkeys(self._spaces, extent))
