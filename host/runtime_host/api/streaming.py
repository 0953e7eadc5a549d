"""Tie a Stream's life to its connection's."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from runtime_host.chat import Stream

HEARTBEAT_SECONDS = 3


@contextmanager
def while_connected(stream: Stream, receive: Receive) -> Iterator[None]:
    """Close the stream as soon as the client goes away, or else on leaving."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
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
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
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
