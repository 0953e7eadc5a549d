"""`/v1/decisions`: the logits of each question's candidates, with no text generated."""

import asyncio
import secrets
import time
from dataclasses import replace
from functools import partial
from typing import Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from runtime_host.chat import Model, Request, RequestError, Stream
from runtime_host.chat.decisions import Closed, Decision

from . import receipts
from .holding import hold_model
from .http import Json, json_response, read_body
from .openai_replies import usage_json
from .streaming import while_connected

MOST_BODY_BYTES = 128 * 1024
PASSED_ON = ("cache_salt", "cache_precision", "priority", "steering")

router = APIRouter(prefix="/v1/decisions")


class Limits(Closed):
    maximumPromptTokens: int = Field(default=2048, ge=1, le=2048)
    maximumForwardTokenWork: int = Field(default=65536, ge=1, le=65536)
    maximumDurationSeconds: float = Field(default=300, gt=0, le=300)


class Envelope(Closed):
    """All of a body but the decision, unless that is in `input`, as openpond sends it."""

    model: str | None = None
    input: Decision | None = None
    limits: Limits = Field(default_factory=Limits)
    schemaVersion: Literal["openpond.decisionModelScoreRequest.v1"] | None = None
    teamId: str | None = None
    requestId: str | None = None
    versionHash: str | None = None


@router.post("")
async def decide(http: HttpRequest) -> Response:
    began, body = time.monotonic(), await read_body(http, MOST_BODY_BYTES)
    name, model = await hold_model(http, body.get("model"))
    if model.locked:
        raise RequestError("A model under a lock scores no decisions.", "model", "inference_parameter_conflict")
    bare = {} if body.get("input") else {field: body.get(field) for field in Decision.model_fields}
    envelope = Envelope.parse({field: body[field] for field in body if field not in (*bare, *PASSED_ON)})
    decision, limits = envelope.input or Decision.parse(bare), envelope.limits
    passed = {field: body[field] for field in PASSED_ON if field in body}
    settings = Request.parse(passed | {"occasion": http.app.state.clerk.occasion()})
    request, facts = await asyncio.to_thread(_prepare, name, model, decision, envelope, settings)
    reply_id, output = f"dec_{secrets.token_hex(12)}", partial(_distributions, decision)
    try:
        async with asyncio.timeout(began + limits.maximumDurationSeconds - time.monotonic()):
            stream = await receipts.start(http, reply_id, model, request, output)
            with while_connected(stream, http.receive):
                usage = (await stream.whole()).usage
    except TimeoutError:
        message = f"The decision took more than its limit of {limits.maximumDurationSeconds:g} s."
        raise RequestError(message, "limits.maximumDurationSeconds", "decision_timeout", 408) from None

    from runtime_host.documents.openpond import sealed

    result = {
        "id": reply_id,
        "object": "decision",
        "model": name,
        "schemaVersion": "openpond.decisionScoringResult.v1",
        **facts,
        "temperature": 1,
        "distributions": output(stream),
        "forwardTokenWork": usage.prompt_tokens,
        "durationMs": round(1000 * (time.monotonic() - began)),
        "usage": usage_json(replace(usage, completion_tokens=0)),
    }
    return json_response(sealed(result))


def _prepare(
    name: str, model: Model, decision: Decision, envelope: Envelope, settings: Request
) -> tuple[Request, Json]:
    """The request, held to its limits, and the hashes that the result states."""
    from runtime_host.chat import evidence
    from runtime_host.documents.openpond import value_hash

    setup, limits = evidence.setup_facts(model), envelope.limits
    artifact = {"id": name, "contentHash": model.adapter.digest} if model.adapter else None
    steerer = model.steerer(settings)
    version = model.adapter.digest if model.adapter else setup["modelHash"]
    if envelope.versionHash not in (None, version):
        raise RequestError(f"The versionHash of {name} is {version}.", "versionHash", "version_mismatch", 409)
    try:
        request = decision.request(model, settings)
    except RequestError as error:
        error.param = "state" if error.param == "messages" else error.param
        raise
    lengths = [*map(len, request.prompt)]
    for limit, what, tokens in (
        ("maximumPromptTokens", "The longest prompt has", max(lengths)),
        ("maximumForwardTokenWork", "Together the prompts have", sum(lengths)),
    ):
        if tokens > (most := getattr(limits, limit)):
            raise RequestError(f"{what} {tokens} tokens, and {limit} is {most}.", f"limits.{limit}", "limit_exceeded")
    asked = {
        "model": setup["model"],
        "artifact": artifact,
        "input": decision.model_dump(),
        "limits": limits.model_dump(),
    }
    return request, {
        "requestHash": value_hash({"schemaVersion": "openpond.decisionScoringRequest.v1", **asked}),
        "modelHash": setup["modelHash"],
        "runtimeHash": setup["runtimeHash"],
        "preparedRowsHash": evidence.prompt_hash(request.prompt),
        "artifact": artifact,
        "profileHash": steerer and steerer.profile.contentHash,
    }


def _distributions(decision: Decision, stream: Stream) -> list[Json | None]:
    """None for a question that was not reached."""
    return [
        question.distribution(len(writer.prompt.tokens), writer.drawn[0][2]) if writer.drawn else None
        for question, writer in zip(decision.questions, stream.writers, strict=True)
    ]
