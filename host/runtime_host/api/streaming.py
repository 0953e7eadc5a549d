"""Tie a Stream's life to its connection's."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from runtime_host.chat import RequestError, Stream

from .logs import CLIENT_LEFT

HEARTBEAT_SECONDS = 3
EVENT_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
Result = TypeVar("Result")


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_disconnected(work: Awaitable[Result], receive: Receive) -> Result:
    """Cancel the work if the client goes away first."""
    task, watcher = asyncio.ensure_future(work), asyncio.create_task(_departure(receive))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise RequestError("The connection closed before the answer was ready.", status=CLIENT_LEFT)
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


@contextmanager
def while_connected(stream: Stream, receive: Receive) -> Iterator[None]:
    """Close the stream as soon as the client goes away, or else on leaving."""

    async def watch() -> None:
        await _departure(receive)
        stream.close()

    with closing(stream):
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()


class EventResponse(StreamingResponse):
    """Server-sent `events` made from `stream`. A timer wakes a silent stream, so that they can include heartbeats."""

    def __init__(self, stream: Stream, events: AsyncIterator[str]) -> None:
        super().__init__(events, headers=EVENT_HEADERS, media_type="text/event-stream")
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with while_connected(self._stream, receive):
            timer = asyncio.create_task(self._beat())
            try:
                await self.stream_response(send)
            finally:
                timer.cancel()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._stream.wake()
