"""What the scheduler is given, what it keeps of each job, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime_host.spec import Admit, Emit, Generation, Held, Media, Outcome, Prefill, Seed

BOUNDARY_INTERVAL = 2048
"""A long prompt keeps a boundary about this often, for a later prompt that shares only its start."""
LEAST_BRANCH = 64
"""A boundary costs a step, so all but a prompt's last must save this many tokens."""


class Job(NamedTuple):
    """One reply to generate. Its prompt is not empty, and with `generation.max_tokens` it fits the context."""

    id: int
    prompt: Sequence[int]
    generation: Generation
    score_prompt: bool = False
    """Report the logprob of every prompt token but the first."""
    boundaries: Sequence[int] = ()
    """The lengths of prefixes that later prompts are likely to share, rising. By default, all but the last token."""
    priority: int = 0
    tiles: Sequence[tuple[int, Media]] = ()
    """Those of its images, each with the place in the prompt where its stand-ins begin."""
    reply: Sequence[int] = ()
    scored: int = 0
    """What it had reported before its last worker died: these tokens, and this many of the prompt's logprobs."""


class Update(NamedTuple):
    """A job's progress. `emit.lane` is the job's id, and an emit with a finish is its last."""

    emit: Emit
    cached_tokens: int


@dataclass(slots=True)
class News:
    """What happened besides Updates."""

    started: list[int] = field(default_factory=list)
    """The jobs and errands that have left the queue."""
    outcomes: list[Outcome] = field(default_factory=list)
    preempted: int = 0


@dataclass(slots=True, eq=False)
class Task:
    job: Job
    tokens: list[int]
    """The prompt, and the reply so far."""
    number: int
    """Its place in the order of arrival."""
    since: int
    """When it began to wait, as if all its waiting had been in one piece."""
    admitted: int = 0
    aged: bool = False
    """It has waited long enough to pass higher priorities, and cannot be displaced by them."""
    stops: set[int] = field(default_factory=set)
    """Where its prefill must pause to keep a boundary."""
    position: int = 0
    """While it runs: how many tokens have state."""
    prefill_end: int = 0
    scored: int = 0
    cached: int | None = None
    follows: "tuple[Task, int] | None" = None
    """While it waits for another task to compute their shared prefix: that task, and the prefix's length."""
    demoted: Held | None = None
    """After a preemption: its state, in the host's memory."""
    fetched: bool = False
    """What it had outside the pool has been brought in, as far as that could be done."""
    unbound: dict[int, int] = field(default_factory=dict)
    """While it runs: where each tile begins that is not encoded yet, and its errand. Prefill waits at the first."""

    @property
    def prefill_left(self) -> int:
        return max(0, self.prefill_end - self.position)

    @property
    def next_chunk(self) -> int:
        ends = [self.prefill_end, *self.unbound, *(stop for stop in self.stops if stop > self.position)]
        return max(0, min(ends) - self.position)

    @property
    def score_from(self) -> int | None:
        return self.scored + 1 if self.job.score_prompt and self.scored + 1 < len(self.job.prompt) else None

    @property
    def reusable(self) -> list[int]:
        """The tokens whose logits it does not need."""
        return self.tokens[: (self.score_from or len(self.tokens)) - 1]

    def place(self) -> tuple[bool, int, int]:
        """A key that sorts the most urgent first."""
        return not self.aged, -self.job.priority, self.number

    def shares_with(self, other: "Task") -> bool:
        ours, theirs = self.job.generation, other.job.generation
        return (ours.namespace, ours.cache_precision) == (theirs.namespace, theirs.cache_precision)

    def admit(self, seed: Seed | None, strategy: int | None, boundaries: bool) -> Admit:
        self.position, self.prefill_end = seed.length if seed else 0, len(self.tokens)
        self.cached = self.position if self.cached is None else self.cached
        if boundaries:
            *earlier, last = self.job.boundaries or [len(self.job.prompt) - 1]
            self.stops.add(last)
            # Where it leaves a cached prompt, a third one probably will too.
            for stop in sorted([*earlier, seed.overlap if seed else 0]):
                if stop - max([self.position, *(kept for kept in self.stops if kept <= stop)]) >= LEAST_BRANCH:
                    self.stops.add(stop)
        generated, handle = len(self.tokens) - len(self.job.prompt), seed.handle if seed else None
        return Admit(self.job.id, tuple(self.tokens), self.job.generation, handle, generated, self.score_from, strategy)

    def prefill(self, rows: int, boundaries: bool) -> Prefill:
        end = self.position + rows
        due = end in self.stops or end // BOUNDARY_INTERVAL > self.position // BOUNDARY_INTERVAL
        return Prefill(self.job.id, self.position, rows, boundaries and due)
