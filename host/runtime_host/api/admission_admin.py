"""The admission service's management, on the main port: its tokens, and who holds its slots."""

from typing import TYPE_CHECKING

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import ConfigDict, Field

from runtime_host.chat import Checked, RequestError

from .http import Json, json_response, read_body

if TYPE_CHECKING:
    from runtime_host.serving.admission import Occupancy
    from runtime_host.serving.ledger import Entry, Grant

    from .admission import Desk

router = APIRouter(prefix="/admin/admission")


class NewToken(Checked):
    model_config = ConfigDict(extra="forbid")

    executionId: str = Field(min_length=1, max_length=256)
    remoteTargetId: str | None = Field(None, min_length=1, max_length=256)
    ttlMs: int = Field(600_000, ge=1, le=365 * 86_400_000)


@router.get("")
async def show_slots(http: HttpRequest) -> Response:
    """A model that is no longer served is listed only while it has requests."""
    desk = _desk(http)
    models = (await desk.ask(lambda admission: admission.survey())).items()
    shown = [(name, each) for name, each in models if name in desk.models.residents or each.running or each.queue]
    return json_response({"data": [_resource(*each) for each in shown]})


@router.post("/tokens")
async def issue_token(http: HttpRequest) -> Response:
    desk, new = _desk(http), NewToken.parse(await read_body(http))
    token, grant = await desk.ask(lambda admission: admission.issue(new.executionId, new.remoteTargetId, new.ttlMs))
    return json_response({"token": token, **_card(grant)}, 201, {"cache-control": "no-store"})


@router.get("/tokens")
async def list_tokens(http: HttpRequest) -> Response:
    desk = _desk(http)
    return json_response({"data": [*map(_card, await desk.ask(lambda _: desk.ledger.grants()))]})


@router.delete("/tokens/{token_id}")
async def revoke_token(http: HttpRequest, token_id: str) -> Response:
    if not (grant := await _desk(http).ask(lambda admission: admission.revoke(token_id))):
        raise RequestError("There is no token with this id.", code="token_not_found", status=404)
    return json_response(_card(grant))


def _desk(http: HttpRequest) -> "Desk":
    desk: Desk | None = getattr(http.app.state, "desk", None)
    if not desk:
        raise RequestError("Start the server with --admission-port to use admission.", code="admission_off", status=404)
    return desk


def _card(grant: "Grant") -> Json:
    return {
        "id": grant.id,
        "executionId": grant.execution,
        "remoteTargetId": grant.target,
        "expiresAtMs": grant.expires,
    }


def _resource(model: str, occupancy: "Occupancy") -> Json:
    from .admission_wire import resource_id

    return {
        "resourceId": resource_id(model),
        "model": model,
        "capacity": occupancy.capacity,
        "running": [
            _entry(entry) | {"slot": entry.slot, "expiresAtMs": entry.expires}
            for entry in sorted(occupancy.running, key=lambda entry: entry.slot or 0)
        ],
        "queue": [
            _entry(entry) | {"present": index < occupancy.present} for index, entry in enumerate(occupancy.queue)
        ],
    }


def _entry(entry: "Entry") -> Json:
    return {
        "executionId": entry.execution,
        "inferenceRequestId": entry.id,
        "logicalAgentId": entry.agent,
        "priority": entry.priority,
        "enqueuedAtMs": entry.enqueued,
    }
