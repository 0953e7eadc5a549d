"""Anthropic's routes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Model, RequestError

from . import receipts
from .holding import hold_model
from .http import MESSAGES_PATH, json_response, read_body
from .messages_replies import MessageNarrator
from .messages_requests import MessagesBody, messages_request
from .translating import renamed

router = APIRouter(prefix=MESSAGES_PATH)


@router.post("")
async def create_message(http: HttpRequest) -> Response:
    body = await read_body(http)
    name, model = await hold_model(http, body.get("model"))
    fields = MessagesBody.parse(body)
    request, names = messages_request(body, fields)
    narrator = MessageNarrator(name, fields)
    with renamed(names), _hosted_wording(model):
        stream = await receipts.start(http, narrator.reply["id"], model, request)
    return await narrator.answer(http, stream, fields.stream)


@router.post("/count_tokens")
async def count_tokens(http: HttpRequest) -> Response:
    body = await read_body(http)
    _, model = await hold_model(http, body.get("model"))
    request, names = messages_request(body, MessagesBody.parse(body))
    with renamed(names), _hosted_wording(model):
        tokens = await model.chat_tokens(request)
    return json_response({"input_tokens": len(tokens)})


@contextmanager
def _hosted_wording(model: Model) -> Iterator[None]:
    """Claude Code recovers from an overflow only if it has the hosted API's wording."""
    try:
        yield
    except RequestError as error:
        if error.code == "context_length_exceeded" and (tokens := re.search(r"\d+", str(error))):
            error.args = (f"prompt is too long: {tokens[0]} tokens > {model.info.context - 1} maximum",)
        raise
