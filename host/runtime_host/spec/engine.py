"""Engine: the contract that the host drives, declared as pluggy hook specs.

Mark each method of an implementation with `@hookimpl`, and keep the names of its arguments. One thread calls them,
except for `grammar_tokenizer` and `grammar_create`, which other threads call while it ticks.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from .embeddings import Passage, Vectors
from .errors import HostError
from .hooks import hookspec
from .media import MediaHooks
from .plan import TickEvents, TickPlan
from .sequences import Seed, StateHooks
from .speech import Hearing, Window
from .state import Encoding, StateSpace
from .strategy import Certificate, Strategy
from .variants import VariantHooks

Capability = Literal[True] | str
"""True, or a sentence that says why not. A request that needs the feature is refused with that sentence."""
PRESUMED = frozenset({"replies", "min_p", "repetition_penalty", "any_tokens", "shared_seeds"})
"""The capabilities that an Engine has unless it gives a reason why not."""


@dataclass(frozen=True)
class EngineInfo:
    arithmetic_id: str
    capabilities: Mapping[str, Capability]
    """Of "exact", "seeds", "state", "variants", "strategies", "grammars", "logprobs", "prompt_logprobs",
    "logit_bias", "penalties", "penalty_window", "min_tokens", "token_filters", "thinking_budget", "images" and
    "schemas", which it lacks unless it says so, and of those in PRESUMED."""
    vocabulary: int
    context: int
    """The most tokens in one lane, prompt and reply together. One lane of this length always fits the pages."""
    max_lanes: int
    tick_rows: int
    """The most prefill rows and decodes in one plan, together."""
    page_tokens: int
    pages: int
    page_bytes: int = 0
    step_bytes: int = 0
    """The weights that every step reads."""
    precision: str = ""
    """The format of the weights, for people to read."""
    spaces: tuple[StateSpace, ...] = ()
    boundaries: bool = False
    """Whether a seed can end only where a Prefill kept a boundary, or a lane ended."""
    vectors: Vectors | None = None
    """With the capability "embeddings" or "rerank"."""
    hearing: Hearing | None = None
    """With the capability "transcription"."""

    def capability(self, name: str) -> Capability:
        return self.capabilities.get(name, name in PRESUMED or f"This backend does not support {name}.")


class Memory(NamedTuple):
    """Pages. The three add up to `EngineInfo.pages`."""

    held: int
    """By lanes, seeds and sequences."""
    cached: int
    """Kept for reuse, and evicted on demand."""
    free: int


class Engine(StateHooks, VariantHooks, MediaHooks, Protocol):
    """The hooks for seeds, state, variants, images, strategies and grammars are needed only with that capability."""

    @hookspec(firstresult=True)
    def describe(self) -> EngineInfo:
        """What this Engine is and can do. It never changes."""

    @hookspec(firstresult=True)
    def memory(self) -> Memory:
        """How the pages are used now. A lane holds enough for the tokens that it was admitted with or has run."""

    @hookspec(firstresult=True)
    def tick(self, plan: TickPlan) -> TickEvents:
        """Run a plan to its end, or raise PlanRefused and change nothing. A fault in one lane ends only that lane."""

    @hookspec(firstresult=True)
    def space_match(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> int:
        """The length of the longest cached prefix of `tokens`. It changes nothing, and promises nothing.

        State that is more tainted than `precision` does not count, here or in `seed_acquire`.
        """

    @hookspec(firstresult=True)
    def seed_acquire(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> Seed:
        """Pin as long a prefix of `tokens` as it can, perhaps none. The lease lapses after SEED_LEASE_TICKS ticks."""

    @hookspec(firstresult=True)
    def seed_release(self, handle: int) -> None:
        """Give up a lease. One that has lapsed or been used is no error."""

    @hookspec(firstresult=True)
    def strategy_register(self, strategy: Strategy) -> Certificate:
        """Load a way of drafting, before any lane opens. Raises LoadError for one that it cannot run."""

    @hookspec(firstresult=True)
    def grammar_tokenizer(self, tokenizer: str, end_tokens: Collection[int]) -> None:
        """Take the text of a tokenizer.json, once, before any `grammar_create`. Raises GrammarError if it cannot."""

    @hookspec(firstresult=True)
    def grammar_create(self, source: str) -> int:
        """Compile llguidance's dialect of Lark into a handle for `Generation.grammar`, or raise GrammarError.

        Several calls may run at once, and beside a tick, so it should let go of the GIL.
        """

    @hookspec(firstresult=True)
    def grammar_free(self, handle: int) -> None:
        """No more lanes will be admitted with it. Those that are open go on."""

    @hookspec(firstresult=True)
    def embed(self, errand: int, passages: Sequence[Passage]) -> None:
        """With `vectors`: open an errand whose result has a row for each. `check_passages` says which to refuse."""

    @hookspec(firstresult=True)
    def transcribe(self, errand: int, window: Window) -> None:
        """With "transcription": open an errand whose result is Heard. `check_window` says which to refuse."""

    @hookspec(firstresult=True)
    def close(self) -> None:
        """Free everything."""


SEED_LEASE_TICKS = 8


class GrammarError(HostError):
    """A grammar that cannot be compiled."""
