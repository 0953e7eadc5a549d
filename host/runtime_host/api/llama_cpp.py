"""llama.cpp's own routes for completions, which editors call."""

import secrets
import time
from collections.abc import AsyncIterator, Mapping

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from runtime_host.chat import Checked, Choice, Logprob, Stream
from runtime_host.serving import Unavailable

from . import receipts
from .holding import hold_model
from .http import Json, dumps, error_body, read_body
from .openai_replies import token_json
from .openai_requests import completion_request
from .streaming import EventResponse, while_connected
from .translating import renamed

router = APIRouter()


class Delivery(Checked):
    stream: bool = False
    response_fields: list[str] = Field([], fail_fast=True)
    """If any, a reply's last object has only these. A slash reaches into an object, and stays in the name."""


class Cursor(Checked):
    input_prefix: str
    input_suffix: str
    prompt: str = ""
    """More text before the cursor, after `input_prefix`."""


@router.post("/completion")
async def complete(http: HttpRequest) -> Response:
    return await _answer(http, await read_body(http), None)


@router.post("/infill")
async def infill(http: HttpRequest) -> Response:
    body = await read_body(http)
    cursor = Cursor.parse(body)
    with renamed({"suffix": "input_suffix"}):
        return await _answer(http, body | {"prompt": cursor.input_prefix + cursor.prompt}, cursor.input_suffix)


async def _answer(http: HttpRequest, body: Json, suffix: str | None) -> Response:
    # llama.vim sends an empty name unless its user has chosen a model.
    name, model = await hold_model(http, None if body.get("model") == "" else body.get("model"))
    delivery, began = Delivery.parse(body), time.monotonic()
    request, names = completion_request(body, suffix)
    reply_id = f"cmpl-{secrets.token_hex(12)}"
    with renamed(names):
        stream = await receipts.start(http, reply_id, model, request)
    encoder = ReplyEncoder(stream, {"id": reply_id, "model": name}, delivery.response_fields, began)
    if delivery.stream:
        return EventResponse(stream, encoder.events())
    with while_connected(stream, http.receive):
        results = [*map(encoder.final, (await stream.whole()).choices)]
    return Response(dumps(results if len(results) > 1 else results[0]), media_type="application/json")


class ReplyEncoder:
    def __init__(self, stream: Stream, head: Json, wanted: list[str], began: float) -> None:
        self._stream, self._head, self._wanted, self._began = stream, head, wanted, began

    async def events(self) -> AsyncIterator[str]:
        """A choice's last event has no text, since clients stop reading at it."""
        try:
            async for choices in self._stream:
                events = []
                for choice in choices:
                    if choice.text or choice.logprobs:
                        events.append(self._partial(choice))
                    if choice.finish_reason:
                        choice.text, choice.logprobs = "", []
                        events.append(self.final(choice))
                yield "".join(f"data: {dumps(event)}\n\n" for event in events) or ": heartbeat\n\n"
        except Unavailable as error:
            yield f"data: {dumps(error_body(error))}\n\n"

    def final(self, choice: Choice) -> Json:
        result = self._partial(choice)
        cached, prompt, drawn = (
            self._stream.cached(choice.index),
            result["tokens_evaluated"],
            result["tokens_predicted"],
        )
        now = time.monotonic()
        first_token = self._stream.first_token or now
        result |= {
            "stop": True,
            "stop_type": "limit" if choice.finish_reason == "length" else "word" if choice.stop_sequence else "eos",
            "stopping_word": choice.stop_sequence or "",
            "truncated": False,
            "tokens_cached": prompt + drawn,
            "timings": {"cache_n": cached}
            | _timings("prompt", prompt - cached, first_token - self._began)
            | _timings("predicted", drawn, now - first_token),
        }
        return _select(result, self._wanted) if self._wanted else result

    def _partial(self, choice: Choice) -> Json:
        writer = self._stream.writers[choice.index]
        result = self._head | {
            "index": choice.index,
            "content": choice.text,
            "stop": False,
            "tokens_evaluated": len(writer.prompt.tokens),
            "tokens_predicted": writer.tokens,
        }
        if choice.logprobs:
            result["completion_probabilities"] = [
                _token(entry) | {"top_logprobs": [*map(_token, entry.alternatives)]} for entry in choice.logprobs
            ]
        return result


def _token(entry: Logprob) -> Json:
    return {"id": entry.token} | token_json(entry)


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _select(result: Json, paths: list[str]) -> Json:
    selected = {}
    for path in paths:
        value: object = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            selected[path] = value
    return selected
