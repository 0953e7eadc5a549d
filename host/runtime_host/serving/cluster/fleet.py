"""Several replicas as one Link. It lasts for as long as any of them can answer."""

import asyncio
import logging
import math
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from runtime_host.routing.budget import Footprint
from runtime_host.scheduler import Errand, Job
from runtime_host.spec import Finish, HostError, LoadError, Memory

from ..process import Receiver
from ..standing import Standing
from ..wire import (
    Call,
    Cancel,
    Command,
    Compile,
    Free,
    Load,
    Loaded,
    Progress,
    Report,
    Returned,
    Submit,
    Teach,
    Unavailable,
)
from .affinity import place
from .deployment import Cluster, Deployment, News
from .member import Member
from .relay import Arrival, Bulletin, Order, identify

PLACING_SECONDS = 120
log = logging.getLogger(__name__)


class Fleet:
    pid = None

    def __init__(self, cluster: Cluster, order: Order, on_restart: Callable[[Collection[int]], None]) -> None:
        """`on_restart` is told of each death that the fleet outlives, with the work that must be sent again."""
        self._cluster, self._order, self._on_restart = cluster, order, on_restart
        self._standings: dict[Deployment, Standing] = {}
        """All are told the same things in the same order, so they give the same names."""
        self._members: dict[Deployment, Member] = {}
        self._inbox: queue.SimpleQueue[tuple[Deployment, int, News] | None] = queue.SimpleQueue()
        self._first: dict[Deployment, tuple[int, Arrival]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lessons: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> list[Member]:
        return [member for member in self._members.values() if member.taught.done()]

    def load(self, load: Load) -> None:
        self._artifact, self._began = load.artifact, time.monotonic()
        for _ in range(self._cluster.replicas):
            self._standings[Deployment(self._cluster, self._order, self._post)] = Standing(lambda name: None)

    def wait(self, seconds: float | None) -> Loaded:
        """The lanes and the pages are those of all the replicas together. None of their memory is the host's."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while len(self._first) < len(self._standings):
            self._gather(deadline)
        arrivals = [arrival for _, arrival in self._first.values()]
        first, infos = arrivals[0].loaded, [arrival.loaded.info for arrival in arrivals]
        self._identity, self._context = identify(self._artifact, first), min(info.context for info in infos)
        for objection in filter(None, map(self._objection, arrivals)):
            raise LoadError(objection)
        lanes, pages = sum(info.max_lanes for info in infos), sum(info.pages for info in infos)
        info = replace(first.info, context=self._context, max_lanes=lanes, pages=pages)
        return first._replace(info=info, footprint=Footprint())

    async def connect(self, receiver: Receiver) -> None:
        self._receiver = receiver
        for deployment, (session, arrival) in self._first.items():
            self._admit(deployment, session, arrival)
        await asyncio.gather(*(member.taught for member in self._members.values()))
        self._loop = asyncio.get_running_loop()
        self._loop.call_soon(self._drain)

    def send(self, command: Command) -> None:
        match command:
            case _ if not self._loop:
                pass
            case Submit(work):
                self._submit(work)
            case Cancel(ids):
                for member in self._members.values():
                    if own := member.work.intersection(ids):
                        member.work -= own
                        member.send(Cancel([*own]))
            case Teach():
                for standing in self._standings.values():
                    standing.teach = command
                for member in self._members.values():
                    member.send(command)
            case Free(name):
                for deployment, standing in self._standings.items():
                    standing.free(name, here.send if (here := self._members.get(deployment)) else lambda _: None)
            case _:
                self._lessons.add(lesson := asyncio.create_task(self._teach(command)))
                lesson.add_done_callback(self._lessons.discard)

    def disconnect(self) -> None:
        if loop := self._loop:
            self._loop = None
            while self._members:
                self._members.popitem()[1].lose()
            loop.call_soon(self._receiver, None)

    def close(self, kill: bool = False) -> None:
        self._inbox.put(None)
        with ThreadPoolExecutor(self._cluster.replicas) as threads:
            threads.map(Deployment.close, self._standings)

    def patrol(self) -> None:
        """Serve takes minutes to give up on a replica that has frozen."""
        for deployment, member in [*self._members.items()]:
            if member.drop_if_silent(seconds := self._order.hang_seconds):
                self._lose(deployment, LoadError(f"It has been silent for {seconds:g} seconds."))

    def _gather(self, deadline: float) -> None:
        now = time.monotonic()
        if now > deadline:
            raise TimeoutError
        if now > self._began + PLACING_SECONDS and not all(deployment.placed for deployment in self._standings):
            raise LoadError(
                f"Ray found no room for a replica of {self._order.model} in {PLACING_SECONDS} seconds. "
                "See what holds its CPUs with `ray status`, or lower --replicas or --threads."
            )
        with suppress(queue.Empty):
            match self._inbox.get(timeout=min(1, deadline - now)):
                case deployment, session, Arrival() as arrival:
                    self._first[deployment] = session, arrival
                case _, _, LoadError() as error:
                    raise error
                case None:
                    raise LoadError(f"{self._order.model} has been shut down.")

    def _objection(self, arrival: Arrival) -> str | None:
        ours, theirs = self._identity, arrival.identity
        for name in (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)):
            return (
                f"The replicas of {self._order.model} would not all give the same replies. One has "
                f"{theirs.get(name, 'nothing')} as its {name}, where {ours.get(name, 'nothing')} is expected. "
                "Give every machine the same files and packages, and every node the same kind of processor."
            )
        if (context := arrival.loaded.info.context) < self._context:
            return f"A replica has a context of {context} tokens, and the others {self._context}. Set --context."
        return None

    def _post(self, deployment: Deployment, session: int, news: News) -> None:
        self._inbox.put((deployment, session, news))
        if loop := self._loop:
            with suppress(RuntimeError):  # It has closed.
                loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        while self._loop and not self._inbox.empty():
            match self._inbox.get():
                case deployment, session, Arrival() as arrival:
                    self._admit(deployment, session, arrival)
                case deployment, _, Bulletin() as bulletin if deployment in self._members:
                    self._read(self._members[deployment], bulletin)
                case deployment, _, LoadError() as error:
                    self._lose(deployment, error)

    def _admit(self, deployment: Deployment, session: int, arrival: Arrival) -> None:
        if objection := self._objection(arrival):
            log.error("The replica %s is kept out. %s", deployment.name, objection)
            deployment.dismiss(session)
        else:
            self._members[deployment] = Member(deployment, session, arrival.loaded, self._standings[deployment])
            log.info("The replica %s of %s has joined.", deployment.name, self._order.model)

    def _lose(self, deployment: Deployment, error: LoadError) -> None:
        log.error("The replica %s of %s is down. %s", deployment.name, self._order.model, error)
        if member := self._members.pop(deployment, None):
            member.lose()
            if self.ready:
                self._on_restart(member.work)
                self._report([])
            else:
                self.disconnect()

    def _submit(self, work: Sequence[Job | Errand]) -> None:
        batches: dict[Member, list[Job | Errand]] = defaultdict(list)
        refused: list[Progress] = []
        member, last = None, None
        for each in work:
            able, problem = {}, None
            for candidate in self.ready:
                try:
                    able[candidate] = candidate.standing.outgoing(each)
                except Unavailable as error:
                    problem = error.with_traceback(None)
            if not able:
                refused.append((each.id, [], [], 0, Finish.ERROR, problem))
                continue
            if not isinstance(each, Job):
                member = min(able, key=lambda candidate: len(candidate.work))
            elif not (member in able and each.generation.choice and each.prompt == last):  # Choices share a prefill.
                held = {candidate.holdings: candidate for candidate in able}
                loads = {holdings: len(candidate.work) for holdings, candidate in held.items()}
                member, last = held[place(loads, each.generation.namespace, each.prompt)], each.prompt
            assert member
            member.work.add(each.id)
            batches[member].append(able[member])
        for member, batch in batches.items():
            member.send(Submit(batch))
        if refused:
            asyncio.get_running_loop().call_soon(self._report, refused)

    def _read(self, member: Member, bulletin: Bulletin) -> None:
        progress, reports, returned, restarts = bulletin
        member.heard = time.monotonic()
        member.work -= {job_id for job_id, _, _, _, finish, _ in progress if finish}
        if reports:
            member.running, member.waiting, member.pages = reports[-1].running, reports[-1].waiting, reports[-1].pages
        for _ in range(restarts):
            self._on_restart(())
        self._report(progress, reports)
        for each in returned:
            if not member.answered(each):
                member.work.discard(each.id)
                self._receiver(each)

    def _report(self, progress: list[Progress], reports: Sequence[Report] = ()) -> None:
        if members := self._members.values():
            self._receiver(
                Report(
                    progress,
                    [ticket_id for report in reports for ticket_id in report.started],
                    sum(member.running for member in members),
                    sum(member.waiting for member in members),
                    Memory(*map(sum, zip(*(member.pages for member in members), strict=True))),
                    sum(report.drafted for report in reports),
                    sum(report.accepted for report in reports),
                    sum(report.preempted for report in reports),
                )
            )

    async def _teach(self, work: Compile | Call) -> None:
        """Every replica does it, or none. One that comes meanwhile is asked too, and a later one by its Standing."""
        answers: dict[Member, object] = {}
        while unasked := [member for member in self._members.values() if member not in answers]:
            answers.update(zip(unasked, await asyncio.gather(*(each.learn(work) for each in unasked)), strict=True))
        if not (answers := {member: answers[member] for member in self._members.values()}):
            return
        outcome = _refusal(work, answers)
        if outcome is None:
            for deployment, standing in self._standings.items():
                member = self._members.get(deployment)  # One that is away gets handles of its own when it returns.
                outcome = standing.incoming(work, answers[member] if member else next(iter(answers.values())))
        self._receiver(Returned(work.id, outcome))


def _refusal(work: Compile | Call, answers: Mapping[Member, Any]) -> object:
    """If some replica could not do it, or did otherwise than the rest: why. What the rest did is then undone."""
    if isinstance(work, Call) and work.hook == "lora_unload":  # One that came later may never have had it.
        return None
    done = {member: answer for member, answer in answers.items() if not isinstance(answer, HostError)}
    refusal = next((answer for member, answer in answers.items() if member not in done), None)
    adapters = done if isinstance(work, Call) and work.hook == "lora_load" else {}
    if len({tuple(adapter.digest for adapter in loaded) for loaded in adapters.values()}) > 1:
        refusal = LoadError("The adapter's files are not the same on every replica's machine.")
    for member, answer in done.items() if refusal else ():
        if isinstance(work, Compile):
            member.send(Free(answer))
        for adapter in adapters.get(member, ()):
            member.ask(Call(0, "lora_unload", [adapter.handle]))
    return refusal
