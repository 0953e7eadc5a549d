"""`/admin/models`: each model's phase, availability and metered time, and the commands that activate and stop it."""

import time
from collections import OrderedDict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import ConfigDict, Field

from runtime_host.chat import Catalogue, Checked, RequestError
from runtime_host.chat.resident import Resident

from .http import Json, json_response, read_body

REMEMBERED = 10_000
"""How many operations are kept, to answer their retries."""
STALE_SECONDS = 2
STATES = {"starting": "starting", "active": "active", "stopping": "retiring", "stopped": "inactive"}

router = APIRouter(prefix="/admin/models")
Dollars = Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]{1,6})?$")]


class UsageApproval(Checked):
    model_config = ConfigDict(extra="forbid")

    hourlyUsd: Dollars
    customerCapUsd: Dollars | None = None


class Command(Checked):
    model_config = ConfigDict(extra="forbid")

    model: str = Field(min_length=1, max_length=4096)
    action: Literal["activate", "stop"]
    operationId: str = Field(min_length=1, max_length=200)
    expectedRevision: int = Field(ge=0)
    idleTimeoutSeconds: float | None = Field(default=None, ge=0, le=10**9)
    usageApproval: UsageApproval | None = None


class Operations(OrderedDict[str, tuple[Command, Json]]):
    """The commands that took effect, each with its answer."""


@router.get("")
async def list_models(http: HttpRequest) -> Response:
    models: Catalogue = http.app.state.models
    await models.refresh(STALE_SECONDS)
    return json_response(
        {
            "data": [card(models, resident) for resident in models.residents.values()],
            "memory": {"limitBytes": models.budget.limit, "usedBytes": models.budget.used},
            "draining": http.app.state.drain.begun,
        }
    )


@router.post("")
async def control_model(http: HttpRequest) -> Response:
    """It answers at once. The model's phase says when the command has been carried out."""
    models: Catalogue = http.app.state.models
    operations: Operations = http.app.state.operations
    command = Command.parse(await read_body(http))
    _, resident = await models.find(command.model)
    if command.operationId in operations:
        earlier, answer = operations[command.operationId]
        if earlier != command:
            raise RequestError("This operationId names another command.", "operationId", "operation_conflict", 409)
        return json_response(answer)
    if command.model in resident.recipe.adapters:
        raise RequestError(f"{command.model} is an adapter, which comes and goes with {resident.recipe.name}.", "model")
    if command.expectedRevision != resident.revision:
        message = f"The revision of {resident.recipe.name} is {resident.revision}, not {command.expectedRevision}."
        raise RequestError(message, "expectedRevision", "revision_conflict", 409)
    (_activate if command.action == "activate" else _stop)(resident, command)
    resident.revision += 1
    answer = {"request": command.model_dump(exclude_none=True), "control": card(models, resident)}
    operations[command.operationId] = command, answer
    if len(operations) > REMEMBERED:
        operations.popitem(last=False)
    return json_response(answer)


def _activate(resident: Resident, command: Command) -> None:
    if resident.unfit and not resident.stay:
        raise RequestError(str(resident.unfit), "model", resident.unfit.reason, 409)
    if approval := command.usageApproval:
        cap = None if approval.customerCapUsd is None else Decimal(approval.customerCapUsd)
        if cap == 0:
            raise RequestError("A cap must be above zero. Leave it out for none.", "usageApproval.customerCapUsd")
        resident.set_price(Decimal(approval.hourlyUsd), cap)
    elif resident.meter.exhausted:
        message = f"{resident.recipe.name} has reached its spending cap. Send a new usageApproval."
        raise RequestError(message, "usageApproval", "cap_reached", 409)
    if command.idleTimeoutSeconds is not None:
        resident.idle_seconds = command.idleTimeoutSeconds
    resident.activate()


def _stop(resident: Resident, command: Command) -> None:
    if command.usageApproval:
        raise RequestError("usageApproval goes with activate, not with stop.", "usageApproval")
    if command.idleTimeoutSeconds is not None:
        raise RequestError("idleTimeoutSeconds goes with activate, not with stop.", "idleTimeoutSeconds")
    resident.stop("explicit_stop")


def card(models: Catalogue, resident: Resident) -> Json:
    resident.check()
    recipe, phase, model = resident.recipe, resident.phase, resident.model
    problem = resident.failure or (None if model else resident.unfit)
    return {
        "id": recipe.name,
        "aliases": [name for name in recipe.names if name != recipe.name],
        "adapters": list(recipe.adapters),
        "source": "named" if resident in models.named else "pulled",
        "state": "unavailable" if problem and phase != "stopping" else STATES[phase],
        "phase": phase,
        "desiredState": "active" if phase in ("starting", "active") else "stopped",
        "onDemand": not resident.barred,
        "revision": resident.revision,
        "availability": {
            "state": "unavailable" if problem else "qualified",
            "reason": problem and problem.reason,
            "message": problem and str(problem),
        },
        "failureCode": resident.failure and resident.failure.reason,
        "activeRequests": resident.active,
        "waitingRequests": len(resident.waiters),
        "idleTimeoutSeconds": resident.idle_seconds or None,
        "memoryBytes": models.budget.charges.get(resident, 0),
        "context": resident.context,
        "backend": model and model.backend,
        "precision": model and model.info.precision,
        "pid": model and model.worker.pid,
        "loads": resident.loads,
        "updatedAt": _text(resident.updated_at),
        "usage": _usage(resident),
    }


def _usage(resident: Resident) -> Json:
    meter = resident.meter
    millis = int(meter.seconds * 1000)
    funding = "active" if meter.running else "closed" if meter.started_at else "pending"
    dollars = {"hourlyUsd": meter.hourly, "customerCapUsd": meter.cap, "chargedUsd": meter.charge(millis)}
    return {
        **{name: None if amount is None else f"{amount:f}" for name, amount in dollars.items()},
        "quantityMillis": millis,
        "startedAt": _text(meter.started_at),
        "lastActivityAt": _text(_moment(resident.used_at)),
        "idleExpiresAt": _text(_moment(resident.idle_expiry)),
        "billableStoppedAt": _text(meter.stopped_at),
        "fundingState": "exhausted" if meter.exhausted else funding,
        "stopReason": resident.stop_reason,
    }


def _moment(monotonic: float | None) -> datetime | None:
    return datetime.now(UTC) + timedelta(seconds=monotonic - time.monotonic()) if monotonic else None


def _text(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z") if moment else None
