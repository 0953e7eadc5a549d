"""The routes that belong to no protocol."""

import asyncio
import ctypes
import sys

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Checked, Detokenizer, RequestError, TokenIds
from runtime_host.serving import Unavailable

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
    if any(model.worker.failure for model in http.app.state.models.values()):
        raise Unavailable("A model's worker process has stopped.")
    return json_response({"status": "ok"})


@router.post("/tokenize")
async def tokenize(http: HttpRequest) -> Response:
    body = await read_body(http)
    _, model = await hold_model(http, body.get("model"))
    if body.get("messages") is None:
        text = Text.parse(body)
        tokens = await asyncio.to_thread(model.vocabulary.encode, text.prompt, text.add_special_tokens)
    elif body.get("prompt") is None:
        tokens = await asyncio.to_thread(model.tokenize_chat, chat_request(body))
    else:
        raise RequestError("Give either prompt or messages, not both.", "prompt")
    response = json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.info.context})
    if len(tokens) > MANY_TOKENS:
        tokens.clear()
        await asyncio.to_thread(_return_memory)
    return response


@router.post("/detokenize")
async def detokenize(http: HttpRequest) -> Response:
    body = await read_body(http)
    _, model = await hold_model(http, body.get("model"))
    tokens = Tokens.parse(body).tokens
    model.check_tokens(tokens, "tokens")
    detokenizer = Detokenizer(model.vocabulary, show_special=True)
    return json_response({"prompt": await asyncio.to_thread(detokenizer.whole, tokens)})


def _return_memory() -> None:
    """Tokenising takes hundreds of bytes a token in small blocks, which glibc keeps once they are freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
