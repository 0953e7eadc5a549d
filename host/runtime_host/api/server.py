"""Run the app until Ctrl-C, or until it has drained after SIGTERM."""

import asyncio
import gc
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from runtime_host.chat import Catalogue

from .heads import BoundedProtocol
from .holding import Drain

GRACE_SECONDS = 2
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep a connection, so that they never send on one that is being closed."""

Prepare = Callable[[], Awaitable[None]]


class Server(uvicorn.Server):
    """Sleeps until a signal comes, where uvicorn's own loop looks for one ten times a second."""

    def __init__(self, config: uvicorn.Config, app: FastAPI, prepare: Prepare, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._models: Catalogue = app.state.models
        self._drain: Drain = app.state.drain
        self._prepare, self._on_ready = prepare, on_ready

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._drain.finished.set)
        loop.add_signal_handler(signal.SIGTERM, self._drain.begin)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        preparing, ending = asyncio.ensure_future(self._prepare()), asyncio.create_task(self._drain.finished.wait())
        await asyncio.wait((preparing, ending), return_when=asyncio.FIRST_COMPLETED)
        ending.cancel()
        if preparing.cancel() or preparing.exception():
            await self._models.close()
            self.should_exit = True
            return None if preparing.cancelled() else preparing.result()
        await super().startup(sockets)

    async def main_loop(self) -> None:
        gc.freeze()
        self._on_ready()
        await self._drain.finished.wait()
        self._drain.begun = True
        await self._models.close()


def serve(
    app: FastAPI, listener: socket.socket, prepare: Prepare, on_ready: Callable[[], None], *others: socket.socket
) -> None:
    """`prepare` runs on the event loop, before any request."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    Server(config, app, prepare, on_ready).run([listener, *others])
