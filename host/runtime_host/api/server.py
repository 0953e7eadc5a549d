"""Run the app until Ctrl-C or SIGTERM."""

import asyncio
import gc
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from runtime_host.chat import Catalogue

GRACE_SECONDS = 2
KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep a connection, so that they never send on one that is being closed."""

Prepare = Callable[[], Awaitable[None]]


class Server(uvicorn.Server):
    """Sleeps until a signal comes, where uvicorn's own loop looks for one ten times a second."""

    def __init__(
        self, config: uvicorn.Config, models: Catalogue, prepare: Prepare, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._models = models
        self._prepare, self._on_ready = prepare, on_ready
        self._stop = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._prepare()
        await super().startup(sockets)

    async def main_loop(self) -> None:
        gc.freeze()
        self._on_ready()
        await self._stop.wait()
        for model in self._models.loaded().values():
            model.worker.disconnect()


def serve(
    app: FastAPI, listener: socket.socket, prepare: Prepare, on_ready: Callable[[], None], *others: socket.socket
) -> None:
    """`prepare` runs on the event loop, before any request."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    Server(config, app.state.models, prepare, on_ready).run([listener, *others])
