"""The routes that belong to no protocol."""

import asyncio

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Checked, Detokenizer, RequestError, TokenIds
from runtime_host.chat.controls import Controls
from runtime_host.chat.vocabulary import Vocabulary
from runtime_host.serving import Unavailable
from runtime_host.serving.memory import return_memory

from .field_aliases import disagreement, refuse
from .holding import hold_model
from .http import Json, json_response, read_body
from .openai_requests import chat_request

router = APIRouter()

MANY_TOKENS = 50_000
SOURCES = ("prompt", "content", "messages")


class Text(Checked):
    prompt: str
    add_special_tokens: bool = True


class Content(Checked):
    """llama.cpp's spelling of Text."""

    content: str
    add_special: bool = False
    parse_special: bool = True


class Pieces(Checked):
    return_token_strs: bool = False
    with_pieces: bool = False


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
    pieces, sources = Pieces.parse(body), [name for name in SOURCES if body.get(name) is not None]
    if len(sources) > 1:
        raise RequestError(f"Give either {sources[0]} or {sources[1]}, not both.", sources[0])
    if sources == ["messages"]:
        tokens = await model.chat_tokens(chat_request(body)[0])
    else:
        tokens = await asyncio.to_thread(_encode, model.vocabulary, body)
    listed = await asyncio.to_thread(_listed, model.vocabulary, tokens, pieces)
    response = json_response(listed | {"count": len(tokens), "max_model_len": model.info.context})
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
    text = await asyncio.to_thread(detokenizer.whole, tokens)
    return json_response(
        {"prompt": text, "content": text}
    )  # vLLM's clients read the first, and llama.cpp's the second.


@router.get("/tokenizer_info")
async def tokenizer_info(http: HttpRequest) -> Response:
    """`?model=NAME` chooses among several models."""
    _, model = await hold_model(http, http.query_params.get("model"))
    facts = {"chat_template": model.template_source, "model_max_length": model.info.context}
    return json_response({"eos_token": None} | model.tokenizer_info | facts)


def _encode(vocabulary: Vocabulary, body: Json) -> list[int]:
    """`add_special` and `add_special_tokens` are one option, whose default is that of the text's own dialect."""
    ours, theirs = body.get("add_special_tokens"), body.get("add_special")
    if None not in (ours, theirs) and ours != theirs:
        raise disagreement("add_special_tokens", "add_special")
    if body.get("content") is None:
        refuse(body, {"parse_special": (True,)}, "Send the text as content.")
        text = Text.parse(body | {"add_special_tokens": theirs if ours is None else ours})
        return vocabulary.encode(text.prompt, text.add_special_tokens)
    given = Content.parse(body | {"add_special": ours if theirs is None else theirs})
    if given.parse_special:
        return vocabulary.encode(given.content, given.add_special)
    controls = Controls(vocabulary.tokenizer, "")
    return (vocabulary.start_tokens if given.add_special else []) + controls.encode(controls.defuse(given.content))


def _listed(vocabulary: Vocabulary, tokens: list[int], pieces: Pieces) -> Json:
    listed: Json = {"tokens": tokens}
    if pieces.return_token_strs:
        listed["token_strs"] = [*map(vocabulary.tokenizer.id_to_token, tokens)]
    if pieces.with_pieces:
        entries = {token: {"id": token, "piece": _text_or_bytes(vocabulary.piece(token))} for token in set(tokens)}
        listed["tokens"] = [entries[token] for token in tokens]
    return listed


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
