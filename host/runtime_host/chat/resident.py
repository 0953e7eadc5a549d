"""A base model that comes and goes, and the requests that hold it or wait for it."""

import asyncio
import logging
import math
import time
from collections import Counter
from contextvars import Context
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from runtime_host.serving import Limits, Unavailable
from runtime_host.serving.memory import Budget, return_memory
from runtime_host.serving.metering import Meter

from .loading import Recipe, Stay, Unqualified
from .model import Model

RETRY_SECONDS = 5
"""After a failure, requests are refused for this long. The next one tries again."""
LEAST_WAITING = 32
"""So many may wait for a load, whatever the limit on the queue, since they may all find lanes."""

Phase = Literal["starting", "active", "stopping", "stopped", "failed"]
Reason = Literal["explicit_stop", "idle_timeout", "cap_reached", "evicted", "native_unavailable", "shutdown"]
log = logging.getLogger(__name__)


class Resident:
    """One task, `_live`, does all the loading and unloading. Everything else says what is wanted, and returns."""

    def __init__(self, recipe: Recipe, budget: Budget, limits: Limits, idle_seconds: float | None) -> None:
        self.recipe, self.idle_seconds, self._budget, self._limits = recipe, idle_seconds, budget, limits
        self.revision = self.active = self.loads = 0
        self.meter, self.updated_at = Meter(), datetime.now(UTC)
        self.loaded_at = self.used_at = self._failed_at = 0.0
        self.context: int | None = None
        """As of its last load."""
        self.stop_reason: Reason | None = None
        """Why it is leaving, or last left."""
        self.barred: Reason | None = None
        """Why no request may load it."""
        self.unfit: Unqualified | None = None
        """What is known against it without trying."""
        self.failure: Unqualified | None = None
        self.stay: Stay | None = None
        """Only while it can answer."""
        self.holders: Counter[Model] = Counter()
        """The open requests of each adapter."""
        self.waiters: dict[asyncio.Future[None], None] = {}
        self._activated = False
        """Whether it is to load though no request waits."""
        self._life: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[bool] | None = None
        self._over = asyncio.Event()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._cap_timer: asyncio.TimerHandle | None = None

    @property
    def model(self) -> Model | None:
        return self.stay.base if self.stay else None

    @property
    def offered(self) -> bool:
        """Whether a request may hope for an answer."""
        return not self.barred and bool(self.stay or not self.unfit)

    @property
    def leaving(self) -> bool:
        return self.stop_reason is not None

    @property
    def settled(self) -> bool:
        return self._loading is None

    @property
    def phase(self) -> Phase:
        if self.stay and not self.leaving:
            return "active"
        if self._activated or (not self.stay and (self.waiters or (self._loading and not self.leaving))):
            return "starting"
        return "failed" if self.failure else "stopping" if self._life else "stopped"

    @property
    def idle_expiry(self) -> float | None:
        """By `time.monotonic`."""
        return self.used_at + self.idle_seconds if self._idle_timer and self.idle_seconds else None

    def enter(self) -> bool:
        """Hold it, if it can answer now. Raises Unavailable if waiting would not help."""
        self.check()
        if refusal := self.refusal():
            raise refusal
        if ready := bool(self.stay and not self.leaving):
            self._admit()
        return ready

    async def wait(self, patient: bool = False) -> None:
        """Hold it once it has loaded. Raises Unavailable."""
        if self.enter():
            return
        name, limits, ticket = self.recipe.name, self._limits, asyncio.get_running_loop().create_future()
        if len(self.waiters) >= max(LEAST_WAITING, limits.queue):
            message = f"Too many requests are waiting for {name} to load. Try again soon, or raise --max-queue."
            raise Unavailable(message, "queue_full", 429, RETRY_SECONDS)
        self.waiters[ticket], seconds = None, min(limits.queue_seconds, limits.request_seconds)
        self._start()
        try:
            async with asyncio.timeout(None if patient or math.isinf(seconds) else seconds):
                await ticket
        except asyncio.CancelledError:
            self._withdraw(ticket)
            raise
        except TimeoutError:
            doing = "still loading" if self._loading and self in self._budget.charges else "waiting for memory"
            kind, status = ("queue", 503) if seconds == limits.queue_seconds else ("request", 504)
            self._withdraw(ticket)
            message = f"{name} is {doing} after {seconds:g} seconds, the limit of --{kind}-timeout."
            raise Unavailable(message, f"{kind}_timeout", status, RETRY_SECONDS) from None

    def let_go(self, adapter: Model) -> None:
        self.holders -= Counter([adapter])

    def leave(self) -> None:
        """Once for each `enter` or `wait` that held it."""
        self.active, self.used_at = self.active - 1, time.monotonic()
        self.check()
        if not self.active:
            self._rest()

    def check(self) -> None:
        """Notice a worker that has given up."""
        if self.model and self.model.worker.failure and not self.failure:
            self._fail(Unqualified("runtime_unavailable", self.model.worker.failure))
            self._depart("native_unavailable")

    def activate(self) -> None:
        self.check()
        self.barred, self.used_at = None, time.monotonic()
        if self.stay and not self.failure and self.stop_reason != "evicted":
            self._remain()
        else:
            self._activated = True
            self._start()

    def stop(self, reason: Reason) -> None:
        """Open requests run to their end. Those that wait are refused, and so are new ones until `activate`."""
        self.barred, self._activated, self.failure = reason, False, None
        self._refuse_waiters()
        self._depart(reason)

    async def close(self) -> None:
        """Open requests fail."""
        self.stop("shutdown")
        if self.model:
            self.model.worker.disconnect()
        self._detach()
        if self._life:
            await asyncio.wait([self._life])

    def set_price(self, hourly: Decimal, cap: Decimal | None) -> None:
        """The meter starts again from zero."""
        running, self.meter = self.meter.running, Meter(hourly, cap)
        if running:
            self._start_meter()

    def give_way(self, asked: bool) -> None:
        if asked and self.stay and not self.leaving:
            self._depart("evicted")
        elif not asked and self.stay and self.stop_reason == "evicted":
            self._remain()

    def refusal(self) -> Unavailable | None:
        name = self.recipe.name
        if self.barred == "shutdown":
            return Unavailable(f"{name} has been shut down.", "shutting_down")
        if self.barred:
            why = "has been stopped" if self.barred == "explicit_stop" else "has reached its spending cap"
            code = "model_stopped" if self.barred == "explicit_stop" else "cap_reached"
            return Unavailable(f"{name} {why}. An administrator can activate it.", code)
        if self.unfit and not self.stay:
            return Unavailable(str(self.unfit), self.unfit.reason)
        if self.failure and (left := self._failed_at + RETRY_SECONDS - time.monotonic()) > 0:
            return Unavailable(str(self.failure), self.failure.reason, 503, math.ceil(left))
        return None

    def _admit(self) -> None:
        self.active, self.used_at = self.active + 1, time.monotonic()
        self._idle_timer = _cancelled(self._idle_timer)

    def _withdraw(self, ticket: asyncio.Future[None]) -> None:
        self.waiters.pop(ticket, None)
        if ticket.done() and not ticket.cancelled() and not ticket.exception():
            self.leave()
        elif self._loading and not (self.waiters or self._activated or self in self._budget.charges):
            self._loading.cancel()  # No other model gives way for nobody's sake. A load that has begun goes on.

    def _take_waiters(self) -> list[asyncio.Future[None]]:
        waiters, self.waiters = self.waiters, {}
        return [ticket for ticket in waiters if not ticket.done()]

    def _refuse_waiters(self) -> None:
        for ticket in self._take_waiters():
            ticket.set_exception(self.refusal() or Unavailable(None))

    def _fail(self, failure: Unqualified) -> None:
        self.failure = Unqualified(failure.reason, str(failure))  # Without the traceback, which holds the model.
        self._failed_at, self._activated = time.monotonic(), False
        self._refuse_waiters()

    def _remain(self) -> None:
        """Those that waited hold it from this moment, so that it cannot be evicted before they have run."""
        self.stop_reason, self._activated, self.updated_at = None, False, datetime.now(UTC)
        for ticket in self._take_waiters():
            self._admit()
            ticket.set_result(None)
        self._watch_cap()
        if not self.active:
            self._rest()

    def _rest(self) -> None:
        self._idle_timer = _cancelled(self._idle_timer)
        if self.leaving:
            self._detach()
        elif self.stay and self.idle_seconds:
            self._idle_timer = asyncio.get_running_loop().call_later(self.idle_seconds, self._depart, "idle_timeout")
        self._budget.wake()

    def _depart(self, reason: Reason) -> None:
        self.stop_reason, self.updated_at = reason, datetime.now(UTC)
        if self._loading:
            self._loading.cancel()
        if not self.active:
            self._rest()

    def _detach(self) -> None:
        self.stay = None
        self._over.set()

    def _start(self) -> None:
        self.failure, self.updated_at = None, datetime.now(UTC)
        self._life = self._life or asyncio.create_task(self._live(), context=Context())  # Not a request's.

    def _start_meter(self) -> None:
        self.meter.start()
        self._watch_cap()

    def _watch_cap(self) -> None:
        self._cap_timer = _cancelled(self._cap_timer)
        if self.meter.exhausted and not self.barred:
            self.stop("cap_reached")
        elif self.meter.running and not self.barred and (left := self.meter.seconds_left) is not None:
            self._cap_timer = asyncio.get_running_loop().call_later(min(left + 0.002, 86_400), self._watch_cap)

    async def _live(self) -> None:
        while self.waiters or self._activated:
            stay, self.stop_reason = Stay(self.recipe, self._budget, self), None
            if await self._load(stay) and stay.base:
                self._over.clear()
                self.stay, self.loads, self.context = stay, self.loads + 1, stay.base.info.context
                self.loaded_at = self.used_at = time.monotonic()
                log.info("Loaded %s.", self.recipe.name)
                self._remain()
                await self._over.wait()
                log.info("Unloading %s: %s.", self.recipe.name, self.stop_reason)
            await stay.end()
            self.meter.stop()
            self._watch_cap()
            if self.barred != "shutdown":
                await asyncio.to_thread(return_memory, collect=True)
        self._life, self.updated_at = None, datetime.now(UTC)

    async def _load(self, stay: Stay) -> bool:
        at_start = bool(self.recipe.opened)
        self._loading = loading = asyncio.create_task(stay.load(self._start_meter))
        await asyncio.wait([loading])
        self._loading = None
        if loading.cancelled():
            return False
        if isinstance(error := loading.exception(), Unqualified) and not self.leaving:
            if not at_start:  # Else it stops the server, which says why.
                log.error("%s did not load. %s", self.recipe.name, error)
            self._fail(error)
        return not (error or self.leaving) and loading.result()


def _cancelled(timer: asyncio.TimerHandle | None) -> asyncio.TimerHandle | None:
    if timer:
        timer.cancel()
    return None
