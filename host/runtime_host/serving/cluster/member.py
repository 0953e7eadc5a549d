"""One session of one replica, as the host sees it."""

import asyncio
import time
from itertools import count
from typing import Any

from runtime_host.spec import Memory

from ..standing import Standing
from ..wire import Call, Command, Compile, Loaded, Returned, Unavailable
from .affinity import Holdings
from .deployment import Deployment


class Member:
    def __init__(self, deployment: Deployment, session: int, loaded: Loaded, standing: Standing) -> None:
        """It is first taught all that `standing` knows."""
        self.standing, self._deployment, self._session, info = standing, deployment, session, loaded.info
        self.holdings = Holdings(info.pages * info.page_tokens, info.max_lanes)
        self.work: set[int] = set()
        """The jobs and errands that it has not ended."""
        self.running, self.waiting, self.pages = 0, 0, Memory(0, 0, info.pages)
        self.heard = time.monotonic()
        """When it last spoke, or was last seen to owe nothing."""
        self._outbox: list[Command] = []
        self._owed = False
        self._sending: asyncio.Task[None] | None = None
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._ids, self._lost = count(-1, -1), False  # Jobs and errands have the other ids.
        standing.forget()
        self.taught = asyncio.create_task(standing.restore(self.send, self.ask))

    def send(self, command: Command) -> None:
        """Ray keeps no order among calls, so one is made at a time, with all that has gathered meanwhile."""
        if not self._lost:
            self._outbox.append(command)
            self._sending = self._sending or asyncio.create_task(self._flush())

    def ask(self, work: Compile | Call) -> asyncio.Future[Any]:
        """Its result, or its HostError."""
        work = work._replace(id=next(self._ids))
        self._asked[work.id] = answer = asyncio.get_running_loop().create_future()
        self.lose() if self._lost else self.send(work)
        return answer

    async def learn(self, work: Compile | Call) -> Any:
        await self.taught
        return await self.ask(self.standing.outgoing(work))

    def answered(self, returned: Returned) -> bool:
        """Whether that was the answer to an `ask`."""
        if answer := self._asked.pop(returned.id, None):
            answer.set_result(returned.outcome)
        return bool(answer)

    def drop_if_silent(self, seconds: float) -> bool:
        """Call it often while there is work."""
        now, owed, self._owed = time.monotonic(), self._owed, bool(self.work or self._asked)
        if not (owed and self._owed):
            self.heard = now
        if silent := now - self.heard > seconds:
            self._deployment.dismiss(self._session)
        return silent

    def lose(self) -> None:
        self._lost, self._outbox = True, []
        for ticket_id in [*self._asked]:
            self.answered(Returned(ticket_id, Unavailable("The replica was lost.")))

    async def _flush(self) -> None:
        while self._outbox:
            commands, self._outbox = self._outbox, []
            await self._deployment.send(self._session, commands)
        self._sending = None
