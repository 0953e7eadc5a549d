"""The token masks that a lane needs besides its grammar's: min_tokens, allowed and banned tokens, a thinking budget."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from runtime_host.spec import Generation, Ints, ThinkingBudget

OTHER_TEXT = "\0"
"""Stands for the text of a token that cannot be part of a marker."""


class ThinkingState(NamedTuple):
    is_open: bool
    tail: str = ""
    """The end of the text so far, in which a marker may have begun."""
    spent: int = 0
    forced: int = 0
    """How many of the closing tokens have been drawn."""


class ThinkingTracker:
    """Follows a reply through its thought. The state is None once the budget can no longer apply."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget, self._pieces = budget, dict(budget.pieces)
        self._longest_end = max(map(len, budget.ends))
        self.state: ThinkingState | None = ThinkingState(is_open=not budget.start)

    @property
    def tokens_left(self) -> int | None:
        return self._budget.tokens - self.state.spent if self.state else None

    def accept(self, token: int) -> None:
        self.state = self._next(self.state, token)

    def forced_after(self, drafts: Sequence[int]) -> int | None:
        return self._forced(reduce(self._next, drafts, self.state))

    def _forced(self, state: ThinkingState | None) -> int | None:
        if state and state.is_open and state.spent >= self._budget.tokens:
            return self._budget.closing[state.forced]
        return None

    def _next(self, state: ThinkingState | None, token: int) -> ThinkingState | None:
        budget = self._budget
        if state is None:
            return None
        if token == self._forced(state):
            return state._replace(forced=state.forced + 1) if state.forced + 1 < len(budget.closing) else None
        text = state.tail + self._pieces.get(token, OTHER_TEXT)
        if not state.is_open:
            if (text := text.lstrip()).startswith(budget.start):
                return ThinkingState(True, text.removeprefix(budget.start))
            return ThinkingState(False, text) if budget.start.startswith(text) else None
        # If a grammar has interrupted the closing tokens, it also decides what follows.
        if state.forced or any(end in text for end in budget.ends):
            return None
        return ThinkingState(True, text[-self._longest_end :], state.spent + 1)


class TokenMasker:
    """A mask depends only on the tokens before it, so drafts, preemption and resuming change none."""

    def __init__(self, generation: Generation, vocabulary: int, reply: Sequence[int]) -> None:
        self._generation, self._vocabulary = generation, vocabulary
        self._reply: list[int] = []
        self._thinking = generation.thinking_budget and ThinkingTracker(generation.thinking_budget)
        self._everything = self._mask(slice(vocabulary))
        self._stops = self._mask([token for token in generation.stop_tokens if 0 <= token < vocabulary])
        self._allowed = None if generation.allowed_tokens is None else self._mask([*generation.allowed_tokens])
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *before, last in generation.banned_sequences:
            self._banned_after.setdefault(tuple(before), []).append(last)
        self._ban_lengths = {len(before) for before in self._banned_after}
        for token in reply:
            self.accept(token)

    @property
    def unmasked_steps(self) -> int:
        """How many of the next tokens are sure to need no mask."""
        if self._allowed is not None or self._banned_after or len(self._reply) < self._generation.min_tokens:
            return 0
        left = self._thinking.tokens_left if self._thinking else None
        return self._generation.max_tokens if left is None else left

    def accept(self, token: int) -> None:
        self._reply.append(token)
        if self._thinking:
            self._thinking.accept(token)

    def mask_after(self, drafts: Sequence[int], grammar_mask: Ints | None) -> Ints | None:
        """Narrow the grammar's mask by each rule in turn. A rule that would leave no token is skipped."""
        mask = grammar_mask
        for rule in self._rules(drafts):
            narrowed = rule & (self._everything if mask is None else mask[: len(rule)])
            if narrowed.any():
                mask = narrowed
        return mask

    def _rules(self, drafts: Sequence[int]) -> Iterable[Ints]:
        if self._thinking and (forced := self._thinking.forced_after(drafts)) is not None:
            yield self._mask([forced])
        if self._allowed is not None:
            yield self._allowed
        if self._banned_after:
            recent = (*self._reply[-max(self._ban_lengths) - 1 :], *drafts)
            endings = (recent[len(recent) - length :] for length in self._ban_lengths if length <= len(recent))
            yield ~self._mask([token for ending in endings for token in self._banned_after.get(ending, ())])
        if len(self._reply) + len(drafts) < self._generation.min_tokens:
            yield ~self._stops

    def _mask(self, tokens: list[int] | slice) -> Ints:
        bits = np.zeros(-(-self._vocabulary // 32) * 32, np.bool_)
        bits[tokens] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


def needs_masker(generation: Generation) -> bool:
    return bool(
        generation.min_tokens or generation.thinking_budget or generation.allowed_tokens or generation.banned_sequences
    )
