"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina, vLLM and TEI have it."""

import asyncio
import base64
import secrets
from typing import Literal, TypeVar

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic_core import to_json

from runtime_host.chat import Checked, Model, RequestError
from runtime_host.chat.embeddings import EmbeddingRequest, RerankRequest, embed, rerank
from runtime_host.spec import Floats

from .field_aliases import Alias, Options, refuse, translated
from .holding import hold_model
from .http import Json, dumps, json_response, read_body
from .streaming import unless_disconnected

router = APIRouter()

UNSUPPORTED: Options = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "embedding_types": (["float"],),
    "endianness": ("little", "native"),
    "modality": ("text",),
    "output_dtype": ("float",),
    "padding": ("do_not_pad",),
    "rank_fields": (["text"],),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message", "late_chunking", "raw_scores"), (False,)),
    **dict.fromkeys(("return_embeddings", "return_multivector", "return_tokenized_input"), (False,)),
    **dict.fromkeys(("chat_template_kwargs", "media_io_kwargs", "mm_processor_kwargs"), ({},)),
    **dict.fromkeys(("chat_template", "images", "instruction", "max_doc_length", "messages", "relevant_spans"), ()),
}
"""Other servers' fields, and the values of each that ask for nothing more than is done anyway."""
UNSUPPORTED_IN_RERANK = {
    **UNSUPPORTED,
    **dict.fromkeys(("activation", "use_activation"), (True,)),
    **dict.fromkeys(("normalize", "normalized", "task"), ()),
}
SIDES = {"left": "left", "right": "right"}
INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), "document"),
}
SHARED_ALIASES = {
    "max_tokens": Alias("truncate_prompt_tokens"),
    "truncate": Alias("truncate", {True: True, False: False, "end": True, "start": True, "none": False}),
    "truncation": Alias("truncate"),
    "truncation_direction": Alias("truncation_side", SIDES),
}
EMBEDDING_ALIASES = {
    **SHARED_ALIASES,
    **dict.fromkeys(("content", "inputs", "texts"), Alias("input")),
    **dict.fromkeys(("input_type", "task"), Alias("input_type", INPUT_TYPES)),
    **dict.fromkeys(("normalized", "use_activation"), Alias("normalize")),
    "embd_normalize": Alias("normalize", {2: True, -1: False}),
    "embedding_type": Alias("encoding_format"),
    "output_dimension": Alias("dimensions"),
}
RERANK_ALIASES = {
    **SHARED_ALIASES,
    "return_text": Alias("return_documents"),
    "texts": Alias("documents"),
    "top_k": Alias("top_n"),
}
FOREIGN_IDS = (
    "The input is token ids, which may be another tokenizer's and would then give a meaningless vector. Send text: "
    "in LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False). "
    'If the ids are this model\'s own, add "model_token_ids": true.'
)
Asked = TypeVar("Asked", bound=Checked)


class Delivery(Checked):
    encoding_format: Literal["float", "base64"] = "float"
    return_documents: bool = False


@router.post("/v1/embeddings")
async def embeddings(http: HttpRequest) -> Response:
    body = await _read(http, UNSUPPORTED)
    with translated(body, EMBEDDING_ALIASES) as fields:
        request, delivery = await _parse(fields, EmbeddingRequest), Delivery.parse(fields)
        if not isinstance(request.input[0], str) and not request.model_token_ids:
            raise RequestError(FOREIGN_IDS, "input", "unsupported_value")
        name, model = await hold_model(http, body.get("model"))
        vectors, tokens = await unless_disconnected(embed(model, request), http.receive)
    head = dumps({"object": "list", **_account(http, name, model, tokens)})
    data = await asyncio.to_thread(_data, vectors, delivery.encoding_format)
    return Response(b'%b,"data":[%b]}' % (head[:-1].encode(), data), media_type="application/json")


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
@router.post("/v1/reranking", include_in_schema=False)
async def reranking(http: HttpRequest) -> Response:
    body = await _read(http, UNSUPPORTED_IN_RERANK)
    with translated(body, RERANK_ALIASES) as fields:
        request, delivery = await _parse(fields, RerankRequest), Delivery.parse(fields)
        name, model = await hold_model(http, body.get("model"))
        ranks, tokens = await unless_disconnected(rerank(model, request), http.receive)
    facts = _account(http, name, model, tokens)
    as_tei = body.get("texts") is not None  # TEI's clients send `texts`, and expect a bare list.
    results: list[Json] = [{"index": index, "score" if as_tei else "relevance_score": score} for index, score in ranks]
    for result in results if delivery.return_documents else ():
        text = {"text": request.documents[result["index"]]}
        result.update(text if as_tei else {"document": text})
    if as_tei:
        return Response(dumps(results), media_type="application/json")
    return json_response({"id": f"rerank-{secrets.token_hex(12)}", **facts, "results": results})


async def _read(http: HttpRequest, unsupported: Options) -> Json:
    body = await read_body(http)
    refuse(body, unsupported)
    if str(body.get("truncate")).lower() == "start":  # Cohere gives the side in the same field.
        return body | {"truncation_side": "left"}
    return body


async def _parse(fields: Json, kind: type[Asked]) -> Asked:
    return await asyncio.to_thread(kind.parse, {name: fields[name] for name in kind.model_fields if name in fields})


def _account(http: HttpRequest, name: str, model: Model, tokens: int) -> Json:
    http.app.state.meter.add(http.state.visit, model.worker.model, prompt_tokens=tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"model": name, "system_fingerprint": model.info.arithmetic_id, "usage": usage}


def _data(vectors: Floats, encoding: str) -> bytes:
    """A vector at a time, so that other threads get their turns."""
    written = (base64.b64encode(row) if encoding == "base64" else row.tolist() for row in vectors.astype("<f4"))
    return b",".join(to_json({"object": "embedding", "index": n, "embedding": each}) for n, each in enumerate(written))
