"""The worker's loop: take the host's commands, run a tick, and send back what it made."""

import os
import socket
import threading
import time
from typing import Any

from runtime_host.routing.engines import OPTIONAL_HOOKS
from runtime_host.scheduler import News, Scheduler, Update
from runtime_host.spec import Engine, Finish, HostError, Unsupported, available_bytes

from .compiler import Compiler
from .disk import DiskTier
from .wire import (
    READ_BYTES,
    Call,
    Cancel,
    Compile,
    Free,
    Progress,
    Report,
    Returned,
    Submit,
    Teach,
    Unavailable,
    Unpacker,
    pack,
)

TICK_SECONDS = 0.02
"""Quick steps are grouped into ticks about this long. Every tick wakes the API process and its clients, on cores that
the kernels were using, and every request waits for the tick that is running."""
MOST_STEPS = 16
LOW_MEMORY = 512 << 20


class Host:
    """The other end of the socket."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._unpacker = Unpacker()
        self._sending = threading.Lock()

    def send(self, *messages: object) -> None:
        """From any thread."""
        with self._sending:
            self._socket.sendall(b"".join(map(pack, messages)))

    def receive(self, wait: bool) -> list[Any]:
        """Every command that has arrived. With `wait`, sleep until there is one."""
        commands: list[Any] = []
        try:
            while data := self._socket.recv(READ_BYTES, 0 if wait and not commands else socket.MSG_DONTWAIT):
                commands += self._unpacker.feed(data)
        except BlockingIOError:
            return commands
        raise ConnectionResetError


class Brake:
    """The pool takes memory as it is used. While the machine is short of it, this evicts so that no more is taken."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._info = engine, engine.describe()
        self._ceiling: int | None = None
        self._next_look = 0.0 if self._info.capability("state") is True else float("inf")

    def apply(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            low = available_bytes() < LOW_MEMORY
            self._ceiling = (self._ceiling or self._used()) if low else None
            self._next_look = now + 1
        if self._ceiling:  # Half of the ceiling is protected, so that lanes cannot empty the cache.
            tick = self._info.tick_rows // self._info.page_tokens
            self._engine.cache_evict(self._used() + tick - self._ceiling, self._ceiling // 2)

    def _used(self) -> int:
        return self._info.pages - self._engine.memory().free


def run(engine: Engine, scheduler: Scheduler, tier: DiskTier | None, host: Host) -> None:
    steps, brake = 1, Brake(engine)
    while True:
        for command in host.receive(wait=not (scheduler.busy or (tier and tier.behind))):
            match command:
                case Submit(jobs):
                    for job in jobs:
                        scheduler.submit(job)
                case Cancel(ids):
                    for job_id in ids:
                        scheduler.cancel(job_id)
                    if not scheduler.busy:
                        _report(engine, scheduler, [], host)
                case Teach():
                    compiler = Compiler(engine, host.send, command)
                case Compile():
                    compiler.start(command)
                case Free(handle):
                    engine.grammar_free(handle)
                case Call():
                    host.send(_call(engine, command))
        if tier and tier.behind:
            tier.work(idle=not scheduler.busy)
        if scheduler.busy:
            brake.apply()
            began = time.perf_counter()
            updates = scheduler.step(steps)
            steps = min(steps + 1, max(1, int(steps * TICK_SECONDS / (time.perf_counter() - began))), MOST_STEPS)
            _report(engine, scheduler, updates, host)


def _report(engine: Engine, scheduler: Scheduler, updates: list[Update], host: Host) -> None:
    """Even of a tick that made nothing, since silence is how the host knows of a hang."""
    news, scheduler.news = scheduler.news, News()
    drafts = sum(emit.drafted for emit, _ in updates), sum(emit.accepted for emit, _ in updates)
    gauges = scheduler.running, scheduler.waiting, engine.memory()
    report = Report([*map(_plain, updates)], news.started, *gauges, *drafts, news.preempted)
    host.send(report, *(Returned(*outcome) for outcome in news.outcomes))


def _plain(update: Update) -> Progress:
    emit, cached = update
    tokens, scores = (
        [(token, logprob, others) for token, logprob, others in each] for each in (emit.tokens, emit.scores)
    )
    error = Unavailable(emit.error or "The backend failed.") if emit.finish == Finish.ERROR else None
    return emit.lane, tokens, scores, cached, emit.finish and str(emit.finish), error


def _call(engine: Engine, call: Call) -> Returned:
    try:
        if (reason := engine.describe().capability(OPTIONAL_HOOKS[call.hook])) is not True:
            raise Unsupported(reason)
        return Returned(call.id, getattr(engine, call.hook)(*call.arguments))
    except HostError as error:
        return Returned(call.id, error)
