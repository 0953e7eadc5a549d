"""OpenAI's routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Catalogue, Stream
from runtime_host.chat.resident import Resident
from runtime_host.routing.pulled import kind_of
from runtime_host.serving import Unavailable

from . import receipts
from .holding import hold_model
from .http import Json, dumps, error_body, json_response, read_body
from .openai_replies import CHAT, COMPLETION, FUNCTIONS_CHAT, Shape, usage_json
from .openai_requests import Delivery, StreamOptions, chat_request, completion_request
from .streaming import EventResponse, while_connected
from .translating import Translated, renamed

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def chat_completions(http: HttpRequest) -> Response:
    body = await read_body(http)
    return await _answer(http, body, chat_request, FUNCTIONS_CHAT if body.get("functions") else CHAT)


@router.post("/completions")
async def completions(http: HttpRequest) -> Response:
    return await _answer(http, await read_body(http), completion_request, COMPLETION)


@router.get("/models")
async def list_models(http: HttpRequest) -> Response:
    models: Catalogue = http.app.state.models
    await models.refresh()
    cards = [_card(http, name, resident) for name, resident in models.names.items() if resident.offered]
    return json_response({"object": "list", "data": cards})


@router.get("/models/{name:path}")
async def show_model(http: HttpRequest, name: str) -> Response:
    _, resident = await http.app.state.models.find(name)
    if not resident.offered:
        raise resident.refusal()
    return json_response(_card(http, name, resident))


def _card(http: HttpRequest, name: str, resident: Resident) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": http.app.state.started,
        "owned_by": "runtime-host",
        "max_model_len": resident.context,
        "kind": kind_of(resident.recipe.name),
        "loaded": resident.phase == "active",
    }


async def _answer(http: HttpRequest, body: Json, parse: Callable[[Json], Translated], shape: Shape) -> Response:
    name, model = await hold_model(http, body.get("model"))
    delivery = Delivery.parse(body)
    reply_id = f"{shape.id_prefix}-{secrets.token_hex(12)}"
    request, names = parse(body)
    with renamed(names):
        stream = await receipts.start(http, reply_id, model, request)
    head = {
        "id": reply_id,
        "object": shape.chunk_object if delivery.stream else shape.whole_object,
        "created": int(time.time()),
        "model": name,
        "system_fingerprint": model.info.arithmetic_id,
    }
    if delivery.stream:
        return EventResponse(stream, _events(stream, head, shape, delivery.stream_options))
    with while_connected(stream, http.receive):
        reply = await stream.whole()
    choices = await asyncio.to_thread(list, map(shape.whole, reply.choices))  # Logprobs can run to megabytes.
    return json_response(head | {"choices": choices, "usage": usage_json(reply.usage)})


async def _events(stream: Stream, head: Json, shape: Shape, options: StreamOptions) -> AsyncIterator[str]:
    include_usage = options.include_usage
    start = f'data: {dumps(head)[:-1]},"choices":['
    end = '],"usage":null}\n\n' if include_usage else "]}\n\n"
    if shape.opening:
        yield "".join(start + dumps(shape.opening(index)) + end for index in range(stream.choices))
    try:
        async for choices in stream:
            if options.continuous_usage_stats:
                end = f'],"usage":{dumps(usage_json(stream.usage))}}}\n\n'
            yield "".join([start + dumps(shape.chunk(choice)) + end for choice in choices]) or ": heartbeat\n\n"
    except Unavailable as error:
        yield f"data: {dumps(error_body(error))}\n\n"
        return
    usage = f'{start}],"usage":{dumps(usage_json(stream.usage))}}}\n\n' if include_usage else ""
    yield usage + "data: [DONE]\n\n"
