"""The routes that belong to no protocol."""

import asyncio

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Checked, Detokenizer, RequestError, TokenIds
from runtime_host.serving import Unavailable
from runtime_host.serving.memory import return_memory

from .holding import hold_model
from .http import json_response, read_body
from .openai_requests import chat_request

router = APIRouter()

MANY_TOKENS = 50_000


class Text(Checked):
    prompt: str
    add_special_tokens: bool = True


class Tokens(Checked):
    tokens: TokenIds


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(http: HttpRequest) -> Response:
    """Well while every named model can answer, if need be by loading. It needs no key, so it names none."""
    for resident in http.app.state.models.named:
        resident.check()
        if resident.failure or not resident.offered:
            raise Unavailable(f"A model has {'failed' if resident.failure else 'been stopped'}. See `runtime-host ps`.")
    return json_response({"status": "ok"})


@router.post("/tokenize")
async def tokenize(http: HttpRequest) -> Response:
    body = await read_body(http)
    _, model = await hold_model(http, body.get("model"))
    if body.get("messages") is None:
        text = Text.parse(body)
        tokens = await asyncio.to_thread(model.vocabulary.encode, text.prompt, text.add_special_tokens)
    elif body.get("prompt") is None:
        tokens = await model.chat_tokens(chat_request(body))
    else:
        raise RequestError("Give either prompt or messages, not both.", "prompt")
    response = json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.info.context})
    if len(tokens) > MANY_TOKENS:
        tokens.clear()
        await asyncio.to_thread(return_memory)
    return response


@router.post("/detokenize")
async def detokenize(http: HttpRequest) -> Response:
    body = await read_body(http)
    _, model = await hold_model(http, body.get("model"))
    tokens = Tokens.parse(body).tokens
    model.check_tokens(tokens, "tokens")
    detokenizer = Detokenizer(model.vocabulary, show_special=True)
    return json_response({"prompt": await asyncio.to_thread(detokenizer.whole, tokens)})
