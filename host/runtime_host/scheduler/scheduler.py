"""Continuous batching over an Engine: admit by priority, decode everyone, and fill the tick with prefill."""

from collections.abc import Callable
from itertools import count

from runtime_host.spec import Admit, Decode, Emit, Engine, Finish, Prefill, Retire, Seed, TickPlan

from .errands import Errand, Errands
from .moves import Move, Tier, demote, fork, promote
from .priority import AGED_SHARE, milliseconds, rank
from .tasks import Job, News, Task, Update
from .tiles import Tiles

OLDEST_SHARE = 4
"""The oldest prompt gets at least a quarter of a tick's prefill rows, so that short ones cannot starve it."""
YIELDING_SHARE = 8
"""Beside a reply of a higher priority, prompts get an eighth of the rows."""


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        strategy: int | None = None,
        tier: Tier | None = None,
        clock: Callable[[], int] = milliseconds,
    ) -> None:
        """Every lane drafts with the strategy in the given slot."""
        self._engine, self._strategy, self._tier, self._clock = engine, strategy, tier, clock
        self._info = engine.describe()
        self._seeds, self._state, self._exact = (
            self._info.capability(name) is True for name in ("seeds", "state", "exact")
        )
        self._waiting: dict[int, Task] = {}
        """The most urgent first, once `_sorted`."""
        self._sorted = True
        self._running: dict[int, Task] = {}
        self._errands, self._tiles = Errands(engine), Tiles(engine)
        self._looks, self._yields = count(1), count()
        self._arrival: tuple[Task, Move] | None = None
        """The one waiting task whose state is on its way into the cache."""
        self._sequence, self._numbers = count(1), count()
        self._stalled = False
        """The head of the queue does not fit, and will not until a lane ends."""
        self.news = News()
        """It grows until the caller replaces it."""

    @property
    def running(self) -> int:
        return len(self._running) + len(self._errands.open)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._errands.waiting)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def submit(self, job: Job | Errand) -> None:
        if isinstance(job, Errand):
            self._errands.submit(job, self._clock())
        else:
            self._enqueue(Task(job, [*job.prompt, *job.reply], next(self._numbers), self._clock(), scored=job.scored))

    def cancel(self, job_id: int) -> None:
        """Free a job's lane now. What it computed stays cached. A job that has ended is no error."""
        if job_id in self._running:
            self._retire([job_id])
        if task := self._waiting.pop(job_id, None):
            self._leave_queue(task)
            self._stalled = False
        if self._errands.cancel(job_id):
            self._engine.tick(TickPlan(next(self._sequence), cancels=[job_id]))

    def step(self, decode_steps: int = 1) -> list[Update]:
        """Run one tick. When there is only decoding to do, it may be `decode_steps` steps long."""
        self._sort()
        if self._may_admit():
            self._age()
        elif self._waiting and (self._exact or self._state):
            self._displace()
        errands = self._errands.plan(self._clock())
        if self._arrival and next(self._arrival[1], True):
            self._arrival[0].fetched, self._arrival, self._stalled = True, None, False
        if errands or self._may_admit() or any(task.prefill_left for task in self._running.values()):
            decode_steps = 1
        if self._growth(decode_steps) > self._room():
            decode_steps = 1
            self._preempt()
        decodes = [Decode(lane, decode_steps) for lane, task in self._running.items() if not task.prefill_left]
        admits = self._admit() if self._may_admit() else []
        prefills = self._share(self._info.tick_rows - len(decodes))
        planned = [*errands, *self._encodings()]
        events = self._engine.tick(TickPlan(next(self._sequence), (), admits, prefills, decodes, (), planned))
        self.news.started += [*errands, *(admit.lane for admit in admits)]
        self.news.outcomes += self._errands.finish([outcome for outcome in events.outcomes if outcome.errand >= 0])
        encoded = [outcome for outcome in events.outcomes if outcome.errand < 0]
        emits = [*events.emits, *self._tiles.finish(encoded, [emit.lane for emit in events.emits if emit.finish])]
        for prefill in prefills:
            self._running[prefill.lane].position += prefill.rows
        updates = [self._record(emit) for emit in emits]
        failed = [self._running[emit.lane] for emit in emits if emit.finish == Finish.ERROR]
        if finished := [emit.lane for emit in emits if emit.finish]:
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
        cancels = self._tiles.drop([self._running[lane] for lane in lanes])
        self._engine.tick(TickPlan(next(self._sequence), [Retire(lane) for lane in lanes], cancels=cancels))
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

    def _enqueue(self, task: Task) -> None:
        self._waiting[task.job.id], self._sorted = task, False

    def _sort(self) -> None:
        if not self._sorted:
            head = next(iter(self._waiting), None)
            self._waiting = {task.job.id: task for task in sorted(self._waiting.values(), key=Task.place)}
            self._sorted, self._stalled = True, self._stalled and head == next(iter(self._waiting), None)

    def _age(self) -> None:
        """Put first a task that has aged past a higher priority, unless such tasks have their share of the lanes."""
        now, head = self._clock(), next(iter(self._waiting.values()))
        if not head.aged and sum(task.aged for task in self._running.values()) < self._info.max_lanes / AGED_SHARE:
            oldest = min(self._waiting.values(), key=lambda task: rank(task.job.priority, task.since, now))
            if oldest.job.priority < head.job.priority:
                oldest.aged, self._sorted = True, False
                self._sort()

    def _displace(self) -> None:
        """Make way for waiting tasks, at the cost of lanes with a lower priority."""
        lanes = sorted((task for task in self._running.values() if not task.aged), key=Task.place, reverse=True)
        pairs = zip(lanes, (task for task in self._waiting.values() if not task.aged), strict=False)
        if victims := [lane for lane, task in pairs if lane.job.priority < task.job.priority]:
            self._unpin()
            for victim in victims[:1] if self._stalled else victims:  # The pages of one may be enough.
                self._suspend(victim)

    def _preempt(self) -> None:
        """Send the least urgent lanes back to the queue until the rest can take a step."""
        if self._growth(1) > self._room():
            self._unpin()
        while self._growth(1) > self._room():
            self._suspend(max(self._running.values(), key=Task.place))

    def _unpin(self) -> None:
        self._stop_arrival()
        if self._tier:
            self._tier.spare(0)

    def _suspend(self, task: Task) -> None:
        self._retire([task.job.id])
        away = sum(self._pages(other.demoted.length) for other in self._waiting.values() if other.demoted)
        if self._state and away + self._pages(task.position) <= self._info.pages:
            task.demoted = demote(self._engine, task.tokens[: task.position], task.job.generation)
        task.fetched, task.since = False, task.since + self._clock() - task.admitted
        self._enqueue(task)
        self._sort()
        self.news.preempted += 1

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
            self._running[lane], task.admitted = task, self._clock()
            self._tiles.request(task)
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

    def _outranked(self, tasks: list[Task]) -> bool:
        return max(task.job.priority for task in tasks) < max(task.job.priority for task in self._running.values())

    def _encodings(self) -> list[int]:
        """Tiles are shared out as prefill is, but by whole ticks."""
        tasks = [task for task in self._running.values() if task.unbound]
        if not tasks or (self._outranked(tasks) and next(self._yields) % YIELDING_SHARE):
            return []
        if next(self._looks) % OLDEST_SHARE:
            tasks.sort(key=lambda task: (-task.job.priority, len(task.unbound)))
        return self._tiles.errands(tasks)

    def _share(self, rows: int) -> list[Prefill]:
        """Divide prefill rows: the oldest prompt's share first, then by priority and the shortest remainder."""
        tasks = [task for task in self._running.values() if task.prefill_left]
        if not tasks:
            return []
        if self._outranked(tasks):
            rows = -(-rows // YIELDING_SHARE)
        grants = dict.fromkeys(tasks, 0)
        grants[tasks[0]] = min(tasks[0].next_chunk, -(-rows // OLDEST_SHARE))
        rows -= grants[tasks[0]]
        for task in sorted(tasks, key=lambda task: (-task.job.priority, task.prefill_left)):
            more = min(rows, task.next_chunk - grants[task])
            grants[task] += more
            rows -= more
        return [task.prefill(grant, self._info.boundaries) for task, grant in grants.items() if grant]
