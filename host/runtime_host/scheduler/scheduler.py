"""Continuous batching over an Engine: admit in order of arrival, decode everyone, and fill the tick with prefill."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from runtime_host.spec import Admit, Decode, Emit, Engine, Generation, Prefill, Retire, TickPlan

OLDEST_SHARE = 4
"""The oldest prompt gets at least a quarter of a tick's prefill rows, so that short ones cannot starve it."""


class Job(NamedTuple):
    """One reply to generate. Its prompt is not empty, and with `generation.max_tokens` it fits the context."""

    id: int
    prompt: Sequence[int]
    generation: Generation
    score_prompt: bool = False
    """Report the logprob of every prompt token but the first."""


class Update(NamedTuple):
    """A job's progress. `emit.lane` is the job's id, and an emit with a finish is its last."""

    emit: Emit
    cached_tokens: int


@dataclass(slots=True, eq=False)
class _Task:
    job: Job
    tokens: list[int]
    """The prompt, and the reply so far."""
    position: int = 0
    """While it runs: how many tokens have state."""
    prefill_end: int = 0
    scored: int = 0
    cached: int | None = None
    follows: "tuple[_Task, int] | None" = None
    """While it waits for another task to compute their shared prefix: that task, and the prefix's length."""

    @property
    def prefill_left(self) -> int:
        return max(0, self.prefill_end - self.position)

    @property
    def score_from(self) -> int | None:
        return self.scored + 1 if self.job.score_prompt and self.scored + 1 < len(self.job.prompt) else None


class Scheduler:
    def __init__(self, engine: Engine, strategy: int | None = None) -> None:
        """Every lane drafts with the strategy in the given slot."""
        self._engine, self._strategy = engine, strategy
        self._info = engine.describe()
        self._seeds = self._info.capability("seeds") is True
        self._waiting: OrderedDict[int, _Task] = OrderedDict()
        self._running: dict[int, _Task] = {}
        self._sequence = count(1)
        self._stalled = False
        """The head of the queue does not fit, and will not until a lane ends."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, job: Job) -> None:
        self._waiting[job.id] = _Task(job, list(job.prompt))

    def cancel(self, job_id: int) -> None:
        """Free a job's lane now. What it computed stays cached. A job that has ended is no error."""
        if job_id in self._running:
            self._retire([job_id])
        if self._waiting.pop(job_id, None):
            self._stalled = False

    def step(self, decode_steps: int = 1) -> list[Update]:
        """Run one tick. When there is only decoding to do, it may be `decode_steps` steps long."""
        if self._may_admit() or any(task.prefill_left for task in self._running.values()):
            decode_steps = 1
        if self._growth(decode_steps) > self._room():
            decode_steps = 1
            self._preempt()
        decodes = [Decode(lane, decode_steps) for lane, task in self._running.items() if not task.prefill_left]
        admits = self._admit() if self._may_admit() else []
        prefills = self._share(self._info.tick_rows - len(decodes))
        events = self._engine.tick(TickPlan(next(self._sequence), (), admits, prefills, decodes))
        for prefill in prefills:
            self._running[prefill.lane].position += prefill.rows
        updates = [self._record(emit) for emit in events.emits]
        if finished := [emit.lane for emit in events.emits if emit.finish]:
            self._retire(finished)
        return updates

    def _record(self, emit: Emit) -> Update:
        task = self._running[emit.lane]
        task.scored += len(emit.scores)
        if emit.tokens:
            task.tokens += [drawn.token for drawn in emit.tokens]
            task.position = len(task.tokens) - 1
        return Update(emit, task.cached or 0)

    def _retire(self, lanes: list[int]) -> None:
        self._engine.tick(TickPlan(next(self._sequence), [Retire(lane) for lane in lanes]))
        self._stalled = False
        for lane in lanes:
            del self._running[lane]

    def _may_admit(self) -> bool:
        return bool(self._waiting) and not self._stalled and len(self._running) < self._info.max_lanes

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._info.page_tokens)

    def _room(self) -> int:
        return self._info.pages - self._engine.memory().held

    def _growth(self, steps: int) -> int:
        """The pages that the decoding lanes may add in `steps` steps."""
        positions = (task.position for task in self._running.values() if not task.prefill_left)
        return sum(self._pages(position + steps) - self._pages(position) for position in positions)

    def _preempt(self) -> None:
        """Send the newest lanes back to the head of the queue until the rest can take a step."""
        while self._growth(1) > self._room():
            lane, task = next(reversed(self._running.items()))
            self._retire([lane])
            self._waiting[lane] = task
            self._waiting.move_to_end(lane, last=False)

    def _admit(self) -> list[Admit]:
        admits: list[Admit] = []
        promised = followers = 0
        for lane, task in self._waiting.items():
            if len(self._running) + followers == self._info.max_lanes:
                break
            if self._follows_another(task):
                followers += 1  # Its lane is kept for it.
                continue
            generation, seed = task.job.generation, None
            if self._seeds:  # The last token is always run, for its logits.
                reusable = (task.score_from or len(task.tokens)) - 1
                seed = self._engine.seed_acquire(task.tokens[:reusable], generation.namespace)
            start = seed.length if seed else 0
            promised += self._pages(len(task.tokens)) - self._pages(start)
            # A spare page for each running lane covers its next step, and keeps preemption from thrashing.
            if promised + len(self._running) > self._room():
                if seed:
                    self._engine.seed_release(seed.handle)
                self._stalled = not followers and not admits
                break
            task.position, task.prefill_end = start, len(task.tokens)
            task.cached = start if task.cached is None else task.cached
            generated = len(task.tokens) - len(task.job.prompt)
            handle = seed.handle if seed else None
            admits.append(
                Admit(lane, tuple(task.tokens), generation, handle, generated, task.score_from, self._strategy)
            )
            self._running[lane] = task
        for admit in admits:
            del self._waiting[admit.lane]
        return admits

    def _follows_another(self, task: _Task) -> bool:
        """Whether a running lane is about to compute a page that this task could then take from the cache."""
        if not self._seeds or task.score_from:
            return False
        page = self._info.page_tokens
        if task.follows and task.follows[0].job.id in self._running and task.follows[0].position < task.follows[1]:
            return True
        task.follows = None
        for other in self._running.values():
            start = other.position // page * page
            end = start + page
            if (
                end <= other.prefill_end
                and end < len(task.tokens)
                and other.job.generation.namespace == task.job.generation.namespace
                and other.tokens[start:end] == task.tokens[start:end]
                and other.tokens[:start] == task.tokens[:start]
            ):
                if self._engine.space_match(task.tokens[:end], task.job.generation.namespace) >= end:
                    return False
                last = min(other.prefill_end, len(task.tokens) - 1)
                shared = next((at for at in range(end, last) if other.tokens[at] != task.tokens[at]), last)
                task.follows = other, shared // page * page
                return True
        return False

    def _share(self, rows: int) -> list[Prefill]:
        """Divide prefill rows: the oldest prompt's share first, then the shortest remainders."""
        tasks = [task for task in self._running.values() if task.prefill_left]
        if not tasks:
            return []
        grants = dict.fromkeys(tasks, 0)
        grants[tasks[0]] = min(tasks[0].prefill_left, -(-rows // OLDEST_SHARE))
        rows -= grants[tasks[0]]
        for task in sorted(tasks, key=lambda task: task.prefill_left):
            more = min(rows, task.prefill_left - grants[task])
            grants[task] += more
            rows -= more
        return [Prefill(task.job.id, task.position, grant) for task, grant in grants.items() if grant]
