"""Continuous batching over an Engine: admit in order of arrival, decode everyone, and fill the tick with prefill."""

from collections import OrderedDict
from itertools import count

from runtime_host.spec import Admit, Decode, Emit, Engine, Finish, Prefill, Retire, Seed, TickPlan

from .moves import Move, Tier, demote, fork, promote
from .tasks import Job, Task, Update

OLDEST_SHARE = 4
"""The oldest prompt gets at least a quarter of a tick's prefill rows, so that short ones cannot starve it."""


class Scheduler:
    def __init__(self, engine: Engine, strategy: int | None = None, tier: Tier | None = None) -> None:
        """Every lane drafts with the strategy in the given slot."""
        self._engine, self._strategy, self._tier = engine, strategy, tier
        self._info = engine.describe()
        self._seeds, self._state = (self._info.capability(name) is True for name in ("seeds", "state"))
        self._waiting: OrderedDict[int, Task] = OrderedDict()
        self._running: dict[int, Task] = {}
        self._arrival: tuple[Task, Move] | None = None
        """The one waiting task whose state is on its way into the cache."""
        self._sequence = count(1)
        self._stalled = False
        """The head of the queue does not fit, and will not until a lane ends."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, job: Job) -> None:
        self._waiting[job.id] = Task(job, list(job.prompt))

    def cancel(self, job_id: int) -> None:
        """Free a job's lane now. What it computed stays cached. A job that has ended is no error."""
        if job_id in self._running:
            self._retire([job_id])
        if task := self._waiting.pop(job_id, None):
            self._leave_queue(task)
            self._stalled = False

    def step(self, decode_steps: int = 1) -> list[Update]:
        """Run one tick. When there is only decoding to do, it may be `decode_steps` steps long."""
        if self._arrival and next(self._arrival[1], True):
            self._arrival[0].fetched, self._arrival, self._stalled = True, None, False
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
        failed = [self._running[emit.lane] for emit in events.emits if emit.finish == Finish.ERROR]
        if finished := [emit.lane for emit in events.emits if emit.finish]:
            self._retire(finished)
        for task in failed if self._state else ():  # If damaged state was the cause, a retry must not meet it again.
            self._engine.unpublish(task.tokens, task.job.generation.namespace)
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
            task = self._running.pop(lane)
            if self._tier:
                for length in (*sorted(stop for stop in task.stops if stop < task.position), task.position):
                    self._tier.keep(task.tokens[:length], task.job.generation)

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
        if self._growth(1) > self._room():
            self._stop_arrival()
            if self._tier:
                self._tier.spare(0)
        while self._growth(1) > self._room():
            lane, task = next(reversed(self._running.items()))
            self._retire([lane])
            away = sum(self._pages(other.demoted.length) for other in self._waiting.values() if other.demoted)
            if self._state and away + self._pages(task.position) <= self._info.pages:
                task.demoted = demote(self._engine, task.tokens[: task.position], task.job.generation)
            task.fetched, self._waiting[lane] = False, task
            self._waiting.move_to_end(lane, last=False)

    def _admit(self) -> list[Admit]:
        admits: list[Admit] = []
        promised = deferred = 0
        for lane, task in self._waiting.items():
            if len(self._running) + deferred == self._info.max_lanes:
                break
            arriving = self._arrival and self._arrival[0] is task
            if arriving or self._follows_another(task):
                deferred += 1  # Its lane is kept for it.
                promised += self._pages(len(task.tokens)) if arriving else 0
                continue
            seed = self._seed(task)
            start = seed.length if seed else 0
            promised += self._pages(len(task.tokens)) - self._pages(start)
            # A spare page for each running lane covers its next step, and keeps preemption from thrashing.
            needed = promised + len(self._running)
            if self._tier:
                self._tier.spare(self._room() - needed)
            fits = needed <= self._room()
            move = self._farther(task, start) if fits else None
            if seed and (move or not fits):
                self._engine.seed_release(seed.handle)
            if not fits:
                self._stalled = not deferred and not admits
                break
            if move:
                self._arrival, deferred = self._arrival or (task, move), deferred + 1
                continue
            admits.append(task.admit(seed, self._strategy, self._info.boundaries))
            self._running[lane] = task
        for admit in admits:
            self._leave_queue(self._waiting.pop(admit.lane))
        return admits

    def _seed(self, task: Task) -> Seed | None:
        if not self._seeds:
            return None
        twin, generation = self._twin(task), task.job.generation
        seed = twin and fork(self._engine, twin.job.id, len(task.reusable))
        return seed or self._engine.seed_acquire(task.reusable, generation.namespace, generation.cache_precision)

    def _farther(self, task: Task, cached: int) -> Move | None:
        """A way to bring more of a task's state into the cache than is there."""
        if task.fetched:
            return None
        if task.demoted:
            return promote(self._engine, task.demoted.sequence) if task.demoted.length > cached else None
        return self._tier.fetch(task.reusable, task.job.generation, cached) if self._tier else None

    def _stop_arrival(self) -> None:
        if self._arrival:
            self._arrival[1].close()
            self._arrival = None

    def _leave_queue(self, task: Task) -> None:
        if self._arrival and self._arrival[0] is task:
            self._stop_arrival()
        if task.demoted:
            self._engine.sequence_free(task.demoted.sequence)
            task.demoted = None

    def _twin(self, task: Task) -> Task | None:
        """A running task with the same prompt, such as another choice of the same request."""
        others = self._running.values() if self._state and not task.score_from else ()
        return next((other for other in others if other.job.prompt == task.tokens and other.shares_with(task)), None)

    def _follows_another(self, task: Task) -> bool:
        """Whether a running lane is about to compute a page that this task could then take from the cache."""
        if not self._seeds or task.score_from:
            return False
        if twin := self._twin(task):
            return self._follow(task, twin, len(task.tokens) - 1)
        page, generation = self._info.page_tokens, task.job.generation
        if task.follows and task.follows[0].job.id in self._running and task.follows[0].position < task.follows[1]:
            return True
        task.follows = None
        for other in self._running.values():
            start = other.position // page * page
            end = start + page
            if (
                end <= other.prefill_end
                and end < len(task.tokens)
                and other.shares_with(task)
                and other.tokens[start:end] == task.tokens[start:end]
                and other.tokens[:start] == task.tokens[:start]
            ):
                if self._engine.space_match(task.reusable, generation.namespace, generation.cache_precision) >= end:
                    return False
                last = min(other.prefill_end, len(task.tokens) - 1)
                shared = next((at for at in range(end, last) if other.tokens[at] != task.tokens[at]), last)
                return self._follow(task, other, shared // page * page)
        return False

    def _follow(self, task: Task, other: Task, length: int) -> bool:
        if other.position >= length:
            return False
        task.follows = other, length
        if self._info.boundaries:
            other.stops.add(length)
        return True

    def _share(self, rows: int) -> list[Prefill]:
        """Divide prefill rows: the oldest prompt's share first, then the shortest remainders."""
        tasks = [task for task in self._running.values() if task.prefill_left]
        if not tasks:
            return []
        grants = dict.fromkeys(tasks, 0)
        grants[tasks[0]] = min(tasks[0].next_chunk, -(-rows // OLDEST_SHARE))
        rows -= grants[tasks[0]]
        for task in sorted(tasks, key=lambda task: task.prefill_left):
            more = min(rows, task.next_chunk - grants[task])
            grants[task] += more
            rows -= more
        return [task.prefill(grant, self._info.boundaries) for task, grant in grants.items() if grant]
