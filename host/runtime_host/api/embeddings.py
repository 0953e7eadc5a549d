"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

import asyncio
import base64
import secrets
from collections.abc import Mapping
from typing import Literal, TypeVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic_core import to_json

from runtime_host.chat import Checked, Model, RequestError
from runtime_host.chat.embeddings import EmbeddingRequest, RerankRequest, embed, rerank
from runtime_host.spec import Floats

from .holding import hold_model
from .http import Json, dumps, json_response, read_body
from .streaming import unless_disconnected

router = APIRouter()

ONLY: Mapping[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "late_chunking": (False,),
    "max_chunks_per_doc": (1,),
    "output_dtype": ("float",),
    "rank_fields": (["text"],),
    "truncation_side": ("right",),
    **dict.fromkeys(("instruction", "messages", "normalize", "normalized", "raw_scores", "task", "use_activation"), ()),
    **dict.fromkeys(("output_dimension", "top_k", "truncation"), ()),
}
"""Other servers' fields, and the values of each that ask for nothing more than is done anyway."""
Asked = TypeVar("Asked", bound=Checked)


class Delivery(Checked):
    encoding_format: Literal["float", "base64"] = "float"
    return_documents: bool = False


@router.post("/v1/embeddings")
async def embeddings(http: HttpRequest) -> Response:
    name, model, request, delivery = await _read(http, EmbeddingRequest)
    vectors, tokens = await unless_disconnected(embed(model, request), http.receive)
    head = dumps({"object": "list", **_account(http, name, model, tokens)})
    data = await asyncio.to_thread(_data, vectors, delivery.encoding_format)
    return Response(b'%b,"data":[%b]}' % (head[:-1].encode(), data), media_type="application/json")


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def reranking(http: HttpRequest) -> Response:
    name, model, request, delivery = await _read(http, RerankRequest)
    ranks, tokens = await unless_disconnected(rerank(model, request), http.receive)
    results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranks]
    for result in results if delivery.return_documents else ():
        result["document"] = {"text": request.documents[result["index"]]}
    facts = _account(http, name, model, tokens)
    return json_response({"id": f"rerank-{secrets.token_hex(12)}", **facts, "results": results})


async def _read(http: HttpRequest, kind: type[Asked]) -> tuple[str, Model, Asked, Delivery]:
    body = await read_body(http)
    for field, allowed in ONLY.items():
        if body.get(field) not in (None, *allowed):
            choice = f"can only be {dumps(allowed[0])}" if allowed else "is not supported"
            raise RequestError(f"{field} {choice}.", field, "unsupported_parameter")
    request = await asyncio.to_thread(kind.parse, {field: body[field] for field in kind.model_fields if field in body})
    delivery = Delivery.parse(body)
    return *await hold_model(http, body.get("model")), request, delivery


def _account(http: HttpRequest, name: str, model: Model, tokens: int) -> Json:
    http.app.state.meter.add(http.state.visit, model.worker.model, prompt_tokens=tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": name, "system_fingerprint": model.info.arithmetic_id, "usage": usage}


def _data(vectors: Floats, encoding: str) -> bytes:
    """A vector at a time, so that other threads get their turns."""
    written = (base64.b64encode(row) if encoding == "base64" else row.tolist() for row in vectors.astype("<f4"))
    return b",".join(to_json({"object": "embedding", "index": n, "embedding": each}) for n, each in enumerate(written))
