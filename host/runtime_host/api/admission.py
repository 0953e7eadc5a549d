"""The admission service: agents lease slots of a model before they call it. No inference request comes this way."""

import asyncio
import sqlite3
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import APIRouter, FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp

from runtime_host.chat import Catalogue, RequestError
from runtime_host.serving import Unavailable
from runtime_host.serving.admission import MOST_ENTRIES, MOST_OWN_ENTRIES, Admission, Occupancy, Scene, wall_ms
from runtime_host.serving.ledger import Entry, Ledger

from . import admission_wire as wire
from .guards import Access, Guard, bearer
from .http import Json, json_response, read_body
from .logs import Observer
from .metrics import Meter
from .openapi import of_admission

MOST_BODY_BYTES = 1_000_000

Answer = TypeVar("Answer")
Body = TypeVar("Body", bound=wire.Call)
router = APIRouter()


class Desk:
    """The ledger has a thread to itself, so that no reply ever waits for its disk."""

    def __init__(self, app: FastAPI, ledger: Ledger, slots: int | None, lease_seconds: int) -> None:
        """`app` is the main one. Without `slots`, a model has one for each of its lanes."""
        self.models: Catalogue = app.state.models
        self._meter: Meter = app.state.meter
        self.ledger, self._slots = ledger, slots
        self.admission = Admission(self.ledger, 1000 * lease_seconds)
        self._thread = ThreadPoolExecutor(1, "admission")
        self._meter.admission = self._gauges

    async def ask(self, work: Callable[[Admission], Answer], *models: str) -> Answer:
        """What it returns is on the disk. `models` are to be known to the ledger, even if they are not loaded."""

        def sit() -> Answer:
            with self.admission.sitting(scene):
                return work(self.admission)

        scene = self._scene(*models)
        try:
            return await asyncio.wrap_future(self._thread.submit(sit))
        except sqlite3.Error as error:
            raise Unavailable(f"The admission ledger cannot be used: {error}.", "ledger_unavailable") from error

    def close(self) -> None:
        self._thread.shutdown()

    def _gauges(self) -> dict[str, Json]:
        """As of each model's latest call, so that a scrape does not touch the ledger."""
        known = {model: Occupancy(slots, [], [], 0) for model, slots in self._scene().capacities.items()}
        return {
            model: {"admission_slots": slots, "admission_leases": len(running), "admission_queue": len(queue)}
            for model, (slots, running, queue, _) in (known | self.admission.occupancy).items()
            if model in self.models.residents
        }

    def _scene(self, *models: str) -> Scene:
        capacities = {name: model.info.max_lanes for name, model in self.models.loaded().items()}
        if self._slots:
            capacities = dict.fromkeys([*capacities, *models, *self.admission.occupancy], self._slots)
        now, clock = wall_ms(), time.monotonic()
        began = [(reply.model, now - int(1000 * (clock - reply.visit.began))) for reply in self._meter.open.values()]
        return Scene(capacities, began)


@router.get("/v1/health")
async def health() -> Response:
    return json_response({"ok": True, "protocolVersion": wire.VERSION})


@router.post("/v1/request")
async def request_slot(http: HttpRequest) -> Response:
    desk, asked = _desk(http), await _read(http, wire.SlotRequest)
    try:
        model = (await desk.models.find(asked.model))[1].recipe.name
    except RequestError as error:
        raise RequestError(str(error), code="RESOURCE_NOT_REGISTERED", status=404) from None
    request_id = asked.inferenceRequestId or f"inference_{uuid.uuid4()}"
    entry = Entry(asked.executionId, request_id, model, asked.logicalAgentId, asked.points)
    standing = await _act(http, lambda admission: admission.request(entry), model)
    if not standing:
        limits = f"{MOST_ENTRIES:,} requests, and {MOST_OWN_ENTRIES:,} of one execution"
        raise Unavailable(f"The queue is full. A model takes {limits}. Try again soon.")
    return _result("request", wire.standing_json(standing, desk.ledger.owner))


@router.get("/v1/status")
async def show_status(http: HttpRequest) -> Response:
    execution, asked = await _execution(http), wire.Subject.parse(dict(http.query_params))
    _check_execution(execution, asked.executionId)
    standing = await _act(http, lambda admission: admission.status(execution, asked.inferenceRequestId))
    unknown = {"status": "unknown", "inferenceRequestId": asked.inferenceRequestId}
    status = wire.standing_json(standing, _desk(http).ledger.owner) if standing else unknown
    return json_response({"kind": "status_result", "status": status})


@router.post("/v1/renew")
async def renew(http: HttpRequest) -> Response:
    asked = await _read(http, wire.Renewal)
    entry = await _act(http, lambda admission: (held := _held(http, asked)) and admission.renew(held))
    if not entry:
        return _result("renew", {"status": "not_found", "inferenceRequestId": asked.admitted.inferenceRequestId})
    admitted = wire.admitted_json(entry, _desk(http).ledger.owner)
    return _result("renew", {"status": "renewed", "admitted": admitted, "expiresAtMs": entry.expires})


@router.post("/v1/release")
async def release(http: HttpRequest) -> Response:
    asked = await _read(http, wire.Release)
    state = asked.outcome.state
    entry = await _act(http, lambda admission: (held := _held(http, asked)) and admission.release(held, state))
    return _result(
        "release", {"status": "released", "inferenceRequestId": entry.id} if entry else {"status": "not_found"}
    )


@router.post("/v1/cancel")
async def cancel(http: HttpRequest) -> Response:
    asked = await _read(http, wire.Cancellation)
    status = await _act(http, lambda admission: admission.cancel(asked.executionId, asked.inferenceRequestId))
    return _result("cancel", {"status": status, "inferenceRequestId": asked.inferenceRequestId})


@router.get("/openapi.json")
async def describe_api(http: HttpRequest) -> Response:
    await _execution(http)
    return json_response(await asyncio.to_thread(of_admission, http.app))


def _desk(http: HttpRequest) -> Desk:
    desk: Desk = http.app.state.desk
    return desk


async def _read(http: HttpRequest, shape: type[Body]) -> Body:
    """No body is read before its token is known to be good."""
    execution, body = await _execution(http), await read_body(http, MOST_BODY_BYTES)
    wire.check_version(body)
    _check_execution(execution, wire.Call.parse(body).executionId)
    return shape.parse(body)


async def _execution(http: HttpRequest) -> str:
    return await _desk(http).ask(lambda admission: _bearers(http, admission))


async def _act(http: HttpRequest, work: Callable[[Admission], Answer], *models: str) -> Answer:
    """The token is checked again, since it may have been revoked while the body came."""

    def checked(admission: Admission) -> Answer:
        _bearers(http, admission)
        return work(admission)

    return await _desk(http).ask(checked, *models)


def _bearers(http: HttpRequest, admission: Admission) -> str:
    if (execution := admission.execution(bearer(http))) is None:
        raise RequestError(
            "The token is missing, unknown or expired. Send it as `Authorization: Bearer TOKEN`.", status=401
        )
    return execution


def _check_execution(execution: str, claimed: str) -> None:
    if claimed != execution:
        raise RequestError("The token is for another executionId.", status=403)


def _held(http: HttpRequest, asked: wire.Renewal) -> Entry | None:
    """The entry whose lease the caller has shown. Call it on the ledger's thread."""
    ledger, shown = _desk(http).ledger, asked.admitted
    entry = ledger.entry(asked.executionId, shown.inferenceRequestId)
    terms = shown.lease.ownerId, shown.resourceId, shown.lease.leaseId
    held = entry and entry.live and terms == (ledger.owner, wire.resource_id(entry.model), entry.lease)
    return entry if held else None


def _result(call: str, outcome: Json) -> Response:
    return json_response({"kind": f"{call}_result", "outcome": outcome})


async def _refusal(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        try:
            await _execution(http)
            error = RequestError(f"There is no route {http.method} {http.scope['path'][:200]}.", status=404)
        except (RequestError, Unavailable) as first:
            error = first
    status = getattr(error, "status", 500)
    body = wire.error_json(error, status)
    http.state.visit.facts["error"] = body["code"]
    return json_response(body, status, {"www-authenticate": "Bearer"} if status == 401 else None)


def add_admission(app: FastAPI, desk: Desk, access: Access, port: int) -> None:
    """Requests to `port` are turned aside at once, so the two ports share no route and no credential."""
    own = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        middleware=[
            Middleware(Observer, app.state.meter.count, _refusal),
            Middleware(Guard, access.check_source, _refusal),
        ],
        exception_handlers=dict.fromkeys((RequestError, Unavailable, HTTPException), _refusal),
    )
    own.include_router(router)
    own.state.desk = app.state.desk = desk

    def by_port(app: ASGIApp) -> ASGIApp:
        return lambda scope, receive, send: (own if scope["server"][1] == port else app)(scope, receive, send)

    app.add_middleware(by_port)
