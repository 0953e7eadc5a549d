"""What Responses and Messages share on the way out: a reply as a series of parts, each opened, filled and closed."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from runtime_host.chat import CallPiece, Choice, Stream, Usage
from runtime_host.serving import Unavailable

from .http import Json, dumps, json_response
from .streaming import EventResponse, while_connected

LONGEST_DELTA = 4096
"""In characters, of up to 12 bytes each when escaped. Lines of about 128 kB have broken Open WebUI."""

Part = Literal["reasoning", "text"] | CallPiece
Events = Iterator[Json]


class Narrator(ABC):
    """Tells one reply as a protocol's events, and builds the whole of it in `reply` meanwhile."""

    reply: Json
    _part: Part | None = None

    @abstractmethod
    def start(self, usage: Usage) -> Events: ...

    @abstractmethod
    def open(self, part: Part) -> Events: ...

    @abstractmethod
    def fill(self, text: str) -> Events: ...

    @abstractmethod
    def close(self, cut_off: bool) -> Events: ...

    @abstractmethod
    def finish(self, last: Choice, usage: Usage) -> Events: ...

    @abstractmethod
    def fail(self, error: Exception) -> Events: ...

    @abstractmethod
    def heartbeat(self) -> Events: ...

    async def answer(self, http: HttpRequest, stream: Stream, streamed: bool) -> Response:
        if streamed:
            return EventResponse(stream, self._follow(stream))
        with while_connected(stream, http.receive):
            async for choices in stream:
                list(self._tell(choices, stream))
        return json_response(self.reply)

    async def _follow(self, stream: Stream) -> AsyncIterator[str]:
        yield _frames(self.start(stream.usage))
        try:
            async for choices in stream:
                if frames := _frames(self._tell(choices, stream) if choices else self.heartbeat()):
                    yield frames
        except Unavailable as error:
            yield _frames(self.fail(error))

    def _tell(self, choices: list[Choice], stream: Stream) -> Events:
        for choice in choices:
            if choice.reasoning:
                yield from self._add("reasoning", choice.reasoning)
            if choice.text:
                yield from self._add("text", choice.text)
            for call in choice.calls:
                yield from self._add(None if call.name is None else call, call.arguments)
            if choice.finish_reason:
                if self._part is not None:
                    yield from self.close(cut_off=choice.finish_reason == "length")
                yield from self.finish(choice, stream.usage)

    def _add(self, part: Part | None, text: str) -> Events:
        """None stands for the part that is open."""
        if part is not None and part != self._part:
            if self._part is not None:
                yield from self.close(cut_off=False)
            self._part = part
            yield from self.open(part)
        for start in range(0, len(text), LONGEST_DELTA):
            yield from self.fill(text[start : start + LONGEST_DELTA])


def _frames(events: Events) -> str:
    return "".join([f"event: {event['type']}\ndata: {dumps(event)}\n\n" for event in events])
