"""What the host asks of one tick, and what comes back. A lane is one generation, named by an integer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from .errands import Outcome
from .sampling import Drawn, Sampling
from .state import Encoding
from .variants import Probe, Steering

LONGEST_NUMBER = 32
"""Under a grammar, a run of digits ends after this many tokens if it can, unless it is in text that allows letters."""


@dataclass(frozen=True)
class ThinkingBudget:
    """Once a thought has run to `tokens` tokens after its `start`, the next tokens are `closing`.

    A grammar comes first: the closing waits until the grammar allows it, as it does after a whole character.
    """

    tokens: int
    closing: tuple[int, ...]
    start: str
    """The text that opens a thought at the start of a reply, after any white space. Empty if the prompt opened it."""
    ends: tuple[str, ...]
    """Any of these texts ends the thought, and the budget with it."""
    pieces: tuple[tuple[int, str], ...]
    """(token, text) pairs, for the tokens that are white space or can be part of `start` or an end."""


@dataclass(frozen=True)
class Generation:
    """All that decides a reply, besides the model and the prompt."""

    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    sampling_seed: int = 0
    choice: int = 0
    """Which of a request's replies this is. Each has noise of its own."""
    stop_tokens: frozenset[int] = frozenset()
    alternatives: int | None = None
    """If not None, report each token's logprob and this many of the likeliest tokens."""
    namespace: str = ""
    """Cached state is shared only within a namespace, so lanes that differ in adapter or steering need their own."""
    grammar: int | None = None
    """A handle from `grammar_create`. The reply stops once the grammar is complete, or at an end token where it may be.

    If `stop_tokens` has none of the grammar's end tokens, they are drawn only where nothing else can be.
    """
    cache_precision: Encoding = "lossless"
    """The most tainted state that it accepts, and how its own is kept outside the pool."""
    adapter: int | None = None
    steering: Steering | None = None
    probe: Probe | None = None
    """It needs a `max_tokens` of 1."""
    min_tokens: int = 0
    """None of the first so many tokens is in `stop_tokens`, unless no other token can be drawn."""
    allowed_tokens: tuple[int, ...] | None = None
    """If not None, only these are drawn, unless a grammar allows none of them."""
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    """The last token of each is not drawn where the reply ends with the others, unless no other token can be."""
    thinking_budget: ThinkingBudget | None = None
    penalty_window: int | None = None
    """If not None, the penalties count only so many of the latest tokens. It is 1 or more."""

    @property
    def needs(self) -> list[str]:
        """The capabilities that it needs for its last five fields."""
        used = {
            "min_tokens": self.min_tokens,
            "token_filters": self.allowed_tokens is not None or self.banned_sequences,
            "thinking_budget": self.thinking_budget,
            "penalty_window": self.penalty_window is not None,
        }
        return [capability for capability, value in used.items() if value]


class Admit(NamedTuple):
    """Open a lane, and reserve the state for its tokens."""

    lane: int
    tokens: Sequence[int]
    generation: Generation
    seed: int | None = None
    """A lease on a cached prefix of `tokens`, which this uses up. Prefill starts where it ends."""
    generated: int = 0
    """How many of the last `tokens` are the lane's own reply so far, when it resumes."""
    score_from: int | None = None
    """Report the logprobs of the prompt from this position on. It must lie past the seed, and past 0."""
    strategy: int | None = None
    """The slot of a registered strategy, to draft with."""


class Prefill(NamedTuple):
    """Run `rows` of a lane's tokens, from its position. Reaching the end of them draws the next token."""

    lane: int
    position: int
    rows: int
    boundary: bool = False
    """Cache the rings and recurrent state as they are after these rows, so that a seed can end there."""


class Decode(NamedTuple):
    """Run up to `steps` steps, each giving one token or more. The tick may end early once any lane has finished."""

    lane: int
    steps: int = 1


class Retire(NamedTuple):
    """Close a lane. Its whole pages are cached as they fill; `publish` caches the rest, and a boundary."""

    lane: int
    publish: bool = True


class TickPlan(NamedTuple):
    """Validated whole, then run in the order of the fields."""

    sequence: int
    """Rises from one accepted plan to the next."""
    retires: Sequence[Retire] = ()
    admits: Sequence[Admit] = ()
    prefills: Sequence[Prefill] = ()
    decodes: Sequence[Decode] = ()
    cancels: Sequence[int] = ()
    """Open errands to drop."""
    errands: Sequence[int] = ()
    """Open errands, the most urgent first. The Engine does one bounded piece of their work, batched as it likes."""


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"


@dataclass(slots=True)
class Emit:
    """What one lane produced in a tick. A finished lane stays open until it is retired."""

    lane: int
    tokens: list[Drawn] = field(default_factory=list)
    """The stop token, if one was drawn, is the last."""
    scores: list[Drawn] = field(default_factory=list)
    """The next of the prompt's logprobs."""
    finish: Finish | None = None
    error: str | None = None
    drafted: int = 0
    accepted: int = 0
    """How many drafts were run, and how many of those were right."""


class TickEvents(NamedTuple):
    sequence: int
    emits: Sequence[Emit]
    outcomes: Sequence[Outcome] = ()
