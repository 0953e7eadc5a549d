"""Vectors of texts, and the ranking of documents for a query."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from runtime_host.serving import Unavailable
from runtime_host.spec import Floats, Passage, Vectors

from .checked import Checked, RequestError
from .model import Model
from .passages import MOST_TOKENS, Passages, Truncation, Windows
from .request import Priority, TokenIds

MOST_INPUTS = 16_384
OPEN_ERRANDS = 2
"""Of one request. Each is about a step's work, so other requests take turns with it, and the worker never waits."""
PROMPT_NAMES = {"query": ("query",), **dict.fromkeys(("document", "passage"), ("document", "passage", "corpus"))}
"""What a model may call its prompt for each `input_type`."""


class _Ask(Checked):
    model_config = ConfigDict(extra="forbid")

    truncate: bool | None = None
    """Whether to cut an input that is too long, or to refuse it. With None, it is read in windows."""
    truncation_side: Literal["left", "right"] = "right"
    """The end from which a cut removes tokens."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Cut each input to this many tokens, or with -1, to as many as the model reads."""
    prompt_name: str | None = None
    priority: Priority = 0


class EmbeddingRequest(_Ask):
    input: list[str] | list[TokenIds]
    dimensions: int | None = Field(None, ge=1)
    input_type: Literal["query", "document", "passage"] | None = None
    normalize: bool | None = None
    """With None, the model's files decide."""
    model_token_ids: bool = False
    """States that the token ids in `input` are this model's. Only HTTP requires it, where clients send OpenAI's."""

    @field_validator("input", mode="before")
    @classmethod
    def _list_inputs(cls, given: Any) -> Any:
        def is_tokens(value: object) -> bool:
            return isinstance(value, list) and all(type(item) is int for item in value)

        inputs = [given] if isinstance(given, str) or (is_tokens(given) and given) else given
        if not isinstance(inputs, list) or not (all(isinstance(x, str) for x in inputs) or all(map(is_tokens, inputs))):
            raise ValueError("it should be a string, a list of token ids, or a list of either")
        if not 0 < len(inputs) <= MOST_INPUTS:
            raise ValueError(f"there should be 1 to {MOST_INPUTS} inputs, not {len(inputs)}")
        return inputs


def _text_of(document: object) -> object:
    return document["text"] if isinstance(document, Mapping) and "text" in document else document


Document = Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | dict[str, Any])]


class RerankRequest(_Ask):
    query: str
    documents: list[Document] = Field(max_length=MOST_INPUTS, fail_fast=True)
    top_n: int = Field(0, ge=0)
    """With 0, all."""
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)
    max_chunks_per_doc: int = Field(0, ge=0, le=MOST_TOKENS)
    """How many of a document's windows to read. For each of these three, 0 is no limit."""


class Rank(NamedTuple):
    document: int
    """Its index."""
    score: float


async def embed(model: Model, request: EmbeddingRequest) -> tuple[Floats, int]:
    """A row for each input, and the number of tokens read."""
    vectors, inputs = _vectors(model, "embeddings"), request.input
    if (request.dimensions or 0) > vectors.dimensions:
        raise RequestError(f"This model's vectors have {vectors.dimensions} dimensions.", "dimensions")
    if request.normalize is False and vectors.normalised:
        raise RequestError("This model always normalises its vectors.", "normalize", "unsupported_parameter")
    passages = _passages(model, request, "input", _prompt(vectors, request.prompt_name, request.input_type))
    if not (texts := [each for each in inputs if isinstance(each, str)]) and (
        request.prompt_name or request.input_type
    ):
        raise RequestError("Token ids are read as they are, so no prompt can be put before them.", "input")
    made = passages.of_texts(texts) if texts else passages.of_tokens(x for x in inputs if isinstance(x, list))
    rows = await _combined(await _run(model, made, request.priority), passages.windows, vectors.normalised)
    if shortened := request.dimensions not in (None, vectors.dimensions):
        rows = np.ascontiguousarray(rows[:, : request.dimensions])
    if shortened if vectors.normalised else request.normalize:
        rows = _normalised(rows)
    return rows, passages.tokens


async def rerank(model: Model, request: RerankRequest) -> tuple[list[Rank], int]:
    """The best first, with ties in the order given; and the number of tokens read."""
    passages = _passages(model, request, "documents", _prompt(_vectors(model, "rerank"), request.prompt_name))
    if not request.documents:
        return [], 0
    limits = request.max_tokens_per_query, request.max_tokens_per_doc, request.max_chunks_per_doc
    pairs = passages.of_pairs(request.query, request.documents, *(limit or None for limit in limits))
    rows = await _combined(await _run(model, pairs, request.priority), passages.windows, normalised=False)
    scores = rows[:, 0].tolist()
    ranks = sorted(map(Rank._make, enumerate(scores)), key=lambda rank: -rank.score)
    return ranks[: request.top_n or None], passages.tokens


async def _combined(rows: Floats, inputs: list[Windows], normalised: bool) -> Floats:
    """A row for each input: the mean of its windows by length, where a query's window has its best document window.

    An input that fits the model keeps its bits.
    """

    def combine(own: Floats, windows: Windows) -> Floats:
        if len(own) == 1:
            return np.asarray(own[0])
        best = own.reshape(len(windows.lengths), windows.per_length, -1).max(axis=1)
        mean = np.average(best, 0, windows.lengths)
        return _normalised(mean) if normalised else np.asarray(mean)

    if len(rows) == len(inputs):
        return rows
    ends = [*accumulate(len(each.lengths) * each.per_length for each in inputs[:-1])]
    return await asyncio.to_thread(lambda: np.array([*map(combine, np.split(rows, ends), inputs)], np.float32))


def _normalised(rows: Floats) -> Floats:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12))


def _vectors(model: Model, capability: str) -> Vectors:
    if (vectors := model.info.vectors) and model.info.capability(capability) is True:
        return vectors
    kind = "a cross-encoder" if capability == "rerank" else "an encoder, or a decoder that has a modules.json"
    reason = model.info.capabilities.get(capability, f"This model is not for /v1/{capability}, which needs {kind}.")
    raise RequestError(str(reason), "model", "unsupported_parameter")


def _prompt(vectors: Vectors, name: str | None, input_type: str | None = None) -> str:
    """A model with no prompt for a type of input reads it like any other."""
    if name is None:
        names = PROMPT_NAMES[input_type] if input_type else ()
        return next((vectors.prompts[each] for each in names if vectors.prompts.get(each)), vectors.default_prompt)
    if input_type:
        raise RequestError("Give either prompt_name or input_type, not both.", "prompt_name")
    if name not in vectors.prompts:
        known = ", ".join(vectors.prompts) or "none"
        raise RequestError(f"There is no prompt named {name[:200]!r}. This model has: {known}.", "prompt_name")
    return vectors.prompts[name]


def _passages(model: Model, request: _Ask, param: str, prompt: str) -> Passages:
    context, asked = model.info.context, request.truncate_prompt_tokens
    if not 0 < (limit := context if asked is None or asked == -1 else asked) <= context:
        raise RequestError(f"truncate_prompt_tokens should be -1, or from 1 to {context}.", "truncate_prompt_tokens")
    truncate = True if request.truncate is None and asked is not None else request.truncate
    return Passages(model, param, Truncation(limit, truncate, request.truncation_side == "left"), prompt)


async def _run(model: Model, passages: Iterable[Passage], priority: int) -> Floats:
    """All are made, and so checked, before the first one runs."""
    model.worker.check_room(priority)
    errands = await asyncio.to_thread(lambda: [*_errands(passages, model.info.tick_rows)])
    waiting, results = enumerate(errands), dict[int, Floats]()

    async def take_turns() -> None:
        for number, errand in waiting:
            results[number] = await model.worker.run("embed", errand, priority, first=not number)

    seconds = model.worker.limits.request_seconds
    tasks = [asyncio.create_task(take_turns()) for _ in errands[:OPEN_ERRANDS]]
    try:
        await asyncio.wait_for(asyncio.gather(*tasks), seconds if seconds < math.inf else None)
    except TimeoutError:
        message = f"The inputs took over {seconds:g} seconds, the limit of --request-timeout. Send fewer at once."
        raise Unavailable(message, "request_timeout", 504) from None
    finally:
        for task in tasks:
            task.cancel()
    return np.concatenate([results[number] for number in range(len(errands))])


def _errands(passages: Iterable[Passage], rows: int) -> Iterator[list[Passage]]:
    """Runs of passages, each with at least `rows` tokens but the last."""
    errand, tokens = list[Passage](), 0
    for passage in passages:
        if tokens >= rows:
            yield errand
            errand, tokens = [], 0
        errand.append(passage)
        tokens += len(passage.tokens)
    yield errand
