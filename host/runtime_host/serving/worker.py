"""The host's handle on a model's worker, which outlasts any one process: work is bounded, timed and never lost."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from runtime_host.routing.budget import Allowance
from runtime_host.routing.bundles import select
from runtime_host.scheduler import Errand, Job
from runtime_host.spec import HostError, LoadError, Memory, Options

from .process import Link, Process
from .revival import STILLBORN, revive
from .standing import Standing
from .tickets import Listener, Ticket
from .wire import Call, Cancel, Compile, Load, Loaded, Report, Returned, Submit, Teach, Unavailable

ATTEMPTS = 3
"""It gives up after this many workers in a row have died with no work to blame, or failed to load."""
SETTLED_SECONDS = 10
"""A worker that lives this long ends such a row."""
LONGEST_LOAD = 86_400
log = logging.getLogger(__name__)


class Limits(NamedTuple):
    queue: float = math.inf
    """How many jobs may wait, beyond one for each lane. Higher priorities may pass a full queue, up to twice this."""
    queue_seconds: float = math.inf
    request_seconds: float = math.inf
    hang_seconds: float = 120
    """A worker that has work and says nothing for this long is replaced."""


@dataclass(slots=True)
class Gauges:
    lanes: int = 0
    queue: int = 0
    pages: Memory = Memory(0, 0, 0)  # noqa: RUF009
    drafted: int = 0
    accepted: int = 0
    preempted: int = 0
    """These three only grow."""


class Worker:
    """It starts loading at once, so the caller can work until `wait`. After `connect`, use it on that loop."""

    def __init__(
        self,
        model: str,
        options: Options,
        backend: str | None = None,
        draft: str = "auto",
        limits: Limits = Limits(),  # noqa: B008
        link: Callable[[Options], Link] = Process,
        allowance: Allowance = Allowance(),  # noqa: B008
    ) -> None:
        self.model, self.options, self.limits = model, options, limits
        self.failure: str | None = None
        """Why it will never answer again."""
        self.restarts, self.gauges, self.job_ids = 0, Gauges(), count()
        self._tickets: dict[int, Ticket] = {}
        self._held: dict[int, Ticket] = {}
        """Those that are not sent, while the worker restarts or a suspect runs alone."""
        self._suspect: Ticket | None = None
        self._loaded: Loaded | None = None
        self._restart: asyncio.Task[None] | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._blameless = 0
        self._heard = self._born = time.monotonic()
        self._new_link, self._link = link, link(options)
        try:
            selection = select(model, backend, with_drafter=draft == "auto")
            self.artifact, self.bundle = selection.artifact, selection.bundle
            self.began = time.time()
            """The worker reads no file of the model before this."""
            for notice in selection.notices:
                log.warning("%s: %s", model, notice)
            self._load = Load(self.artifact, options, backend, self.bundle, *selection.drafting(draft), allowance)
            self._link.load(self._load)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int | None:
        return self._link.pid

    @property
    def replicas(self) -> int:
        """How many Engines can take its work now."""
        return int(not self.failure and not self._restart)

    @property
    def busy(self) -> bool:
        return bool(self._tickets)

    @property
    def jobs(self) -> list[Job]:
        """Those that have not ended."""
        return [ticket.work for ticket in self._tickets.values() if isinstance(ticket.work, Job)]

    def wait(self, seconds: float | None = None) -> Loaded:
        """Block until the model has loaded. Raises TimeoutError if that takes more than `seconds` from now."""
        if self._loaded is None:
            self._loaded, self._load_seconds = self._link.wait(seconds), time.monotonic() - self._born
            self.gauges.pages = Memory(0, 0, self._loaded.info.pages)
        return self._loaded

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._standing = Standing(lambda name: loop.call_soon_threadsafe(self._free, name))
        await self._link.connect(self._receive)

    def disconnect(self) -> None:
        """Fail the jobs that are running, and refuse new ones."""
        self._give_up(f"{self.model} has been shut down.")
        if self._restart:
            self._restart.cancel()

    def close(self) -> None:
        """End the process. It needs no event loop."""
        self.failure = self.failure or f"{self.model} has been shut down."
        self._link.close()

    def check_room(self, priority: int = 0) -> None:
        """Raise Unavailable if a new request would be refused."""
        if self.failure:
            raise Unavailable(self.failure)
        lanes, queue = self.wait().info.max_lanes, self.limits.queue
        if len(self._tickets) >= lanes + queue:
            ahead = sum(ticket.priority >= priority for ticket in self._tickets.values())
            if ahead >= lanes + queue or len(self._tickets) >= 2 * (lanes + queue):
                message = f"The queue of {self.model} is full. Try again soon, or raise --max-queue."
                raise Unavailable(message, "queue_full", 429, self._retry_after())

    def submit(self, jobs: Sequence[tuple[Job, Listener]]) -> None:
        """Each listener hears of its job's progress, up to a finish or a cancel. Take the ids from `job_ids`."""
        self.check_room(jobs[0][0].priority)
        self._add([Ticket(job, listener) for job, listener in jobs])

    def cancel(self, job_ids: Sequence[int]) -> None:
        if sent := [job_id for job_id in job_ids if (ticket := self._remove(job_id)) and ticket.sent]:
            self._link.send(Cancel(sent))
            self._dispatch()

    async def run(self, hook: str, argument: object, priority: int = 0, first: bool = True) -> Any:
        """The result of an errand, or its HostError. A full queue refuses only the `first` errand of a request."""
        if first:
            self.check_room(priority)
        errand = Errand(next(self.job_ids), hook, argument, priority)
        try:
            return await self._ask(errand)
        finally:
            self.cancel([errand.id])

    def teach(self, tokenizer: str, end_tokens: Collection[int]) -> None:
        """Hand over the text of a tokenizer.json, once, before any `compile`."""
        self._standing.teach = Teach(tokenizer, frozenset(end_tokens))
        self._link.send(self._standing.teach)

    async def compile(self, source: str) -> int:
        """A handle that lasts for as long as the object does. Raises GrammarError."""
        handle: int = await asyncio.shield(self._ask(Compile(next(self.job_ids), source)))
        return handle

    async def call(self, hook: str, *arguments: object) -> Any:
        """Run one of the Engine's hooks, between two ticks."""
        return await asyncio.shield(self._ask(Call(next(self.job_ids), hook, arguments)))

    def _ask(self, work: Errand | Compile | Call) -> asyncio.Future[Any]:
        if self.failure:
            raise Unavailable(self.failure)
        answer = asyncio.get_running_loop().create_future()
        self._add([Ticket(work, answer, started=not isinstance(work, Errand))])
        return answer

    def _add(self, tickets: Sequence[Ticket]) -> None:
        if not self._tickets:
            self._heard = time.monotonic()
        for ticket in tickets:
            self._tickets[ticket.work.id] = self._held[ticket.work.id] = ticket
        self._dispatch()
        self._arm()

    def _remove(self, ticket_id: int) -> Ticket | None:
        self._held.pop(ticket_id, None)
        return self._tickets.pop(ticket_id, None)

    def _fail(self, ticket: Ticket, error: Unavailable) -> None:
        if self._remove(ticket.work.id):
            if ticket.sent:
                self._link.send(Cancel([ticket.work.id]))
            ticket.settle(error)

    def _dispatch(self) -> None:
        """Send all that is held, unless it must wait while the suspects run one at a time."""
        while self._held and not self._restart and not self.failure:
            if self._suspect and self._suspect.suspect and self._suspect.work.id in self._tickets:
                return
            worst = max(self._held.values(), key=lambda ticket: ticket.deaths)
            self._suspect = worst if worst.suspect else None
            self._send([worst] if worst.suspect else [*self._held.values()])

    def _send(self, tickets: Sequence[Ticket]) -> None:
        queued, refused = [], []
        for ticket in tickets:
            del self._held[ticket.work.id]
            try:
                work, ticket.sent = self._standing.outgoing(ticket.remaining()), True
                queued.append(work) if isinstance(work, Job | Errand) else self._link.send(work)
            except Unavailable as error:
                refused.append((ticket, error.with_traceback(None)))
        if queued:
            self._link.send(Submit(queued))
        for refusal in refused:
            self._fail(*refusal)

    def _free(self, name: int) -> None:
        self._standing.free(name, self._link.send)

    def _receive(self, message: Report | Returned | None) -> None:
        self._heard = time.monotonic()
        match message:
            case Report():
                self._record(message)
            case Returned(ticket_id, outcome):
                if ticket := self._remove(ticket_id):
                    failed = isinstance(outcome, HostError)
                    ticket.settle(outcome if failed else self._standing.incoming(ticket.work, outcome))
            case None if not self.failure and not self._restart:
                self._restart = asyncio.create_task(self._recover())
        self._dispatch()

    def _record(self, report: Report) -> None:
        gauges = self.gauges
        gauges.lanes, gauges.queue, gauges.pages = report.running, report.waiting, report.pages
        gauges.drafted += report.drafted
        gauges.accepted += report.accepted
        gauges.preempted += report.preempted
        for ticket in filter(None, map(self._tickets.get, report.started)):
            ticket.started = True
        for progress in report.progress:
            job_id, _, _, _, finish, _ = progress
            if found := self._remove(job_id) if finish else self._tickets.get(job_id):
                found.advance(progress)

    def _arm(self) -> None:
        """Only while there is work, so that an idle server never wakes."""
        if self._tickets and not self._watch:
            self._watch = asyncio.get_running_loop().call_later(min(1, min(self.limits[1:]) / 4), self._patrol)

    def _patrol(self) -> None:
        self._watch, now, limits = None, time.monotonic(), self.limits
        for ticket in [ticket for ticket in self._tickets.values() if isinstance(ticket.work, Job | Errand)]:
            if now - ticket.arrived > limits.request_seconds:
                message = f"The request took over {limits.request_seconds:g} seconds, the limit of --request-timeout."
                self._fail(ticket, Unavailable(message, "request_timeout", 504))
            elif now - ticket.arrived > limits.queue_seconds and not ticket.started:
                message = f"The request waited for over {limits.queue_seconds:g} seconds, the limit of --queue-timeout."
                self._fail(ticket, Unavailable(message, "queue_timeout", 503, self._retry_after()))
        if not any(ticket.sent and not isinstance(ticket.work, Compile) for ticket in self._tickets.values()):
            self._heard = now  # A compilation runs beside the ticks, and has a deadline of its own.
        elif now - self._heard > limits.hang_seconds:
            log.error("The worker of %s has been silent for %g seconds.", self.model, limits.hang_seconds)
            self._link.disconnect()
        self._dispatch()
        self._arm()

    def _retry_after(self) -> int:
        """Half as long as the queue's head has waited."""
        now = time.monotonic()
        arrived = next((ticket.arrived for ticket in self._tickets.values() if not ticket.started), now)
        return min(60, max(1, round((now - arrived) / 2)))

    def _give_up(self, failure: str) -> None:
        self.failure = self.failure or failure
        self._link.disconnect()
        for ticket in [*self._tickets.values()]:
            self._fail(ticket, Unavailable(self.failure))

    def _take_back(self, tickets: Sequence[Ticket]) -> None:
        """Hold the work of an Engine that has died, and fail what cannot go on."""
        exact = self.wait().info.capability("exact") is True
        verdicts = [(ticket, ticket.bereave(exact)) for ticket in tickets]
        self._held |= {ticket.work.id: ticket for ticket in tickets}
        for ticket, verdict in verdicts:
            if verdict:
                self._fail(ticket, verdict)

    async def _recover(self) -> None:
        log.error("The worker of %s has died. Starting another.", self.model)
        blamed = any(ticket.sent for ticket in self._tickets.values())
        self._blameless = 0 if blamed or time.monotonic() - self._born > SETTLED_SECONDS else self._blameless + 1
        self._held, self.gauges.lanes, self.gauges.queue, problem = {}, 0, 0, STILLBORN
        self._take_back([*self._tickets.values()])
        self._suspect = None
        while self._blameless < ATTEMPTS and not self.failure:
            try:
                await self._replace()
            except (LoadError, OSError) as error:
                self._blameless, problem = self._blameless + 1, str(error) or "It hangs."
            else:
                self._restart, self._heard = None, time.monotonic()
                self._dispatch()
                return
        self._give_up(f"The worker of {self.model} has died, and cannot be restarted. {problem}")
        log.error(self.failure)
        await asyncio.to_thread(self._link.close, kill=True)

    async def _replace(self) -> None:
        self._standing.forget()
        self._link.disconnect()
        await asyncio.to_thread(self._link.close, kill=True)
        self._link, self.restarts = self._new_link(self.options), self.restarts + 1
        seconds = min(self.limits.hang_seconds + 3 * self._load_seconds, LONGEST_LOAD)
        await revive(self._link, self._load, self.wait(), self.began, self._standing, self._receive, seconds)
        self._born = time.monotonic()
