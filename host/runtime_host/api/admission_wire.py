"""The admission protocol's messages, version 1."""

import hashlib
import re
from typing import Annotated, Literal

from pydantic import Field

from runtime_host.chat import Checked, RequestError
from runtime_host.scheduler.priority import LEVELS
from runtime_host.serving.admission import Standing
from runtime_host.serving.ledger import QUEUED, RUNNING, Entry

from .http import Json

VERSION = 1
CODES = {401: "UNAUTHORIZED", 403: "UNAUTHORIZED", 500: "INTERNAL_ERROR", 503: "SCHEDULER_UNAVAILABLE"}
OWN_CODES = ("PROTOCOL_MISMATCH", "RESOURCE_NOT_REGISTERED")
VERIFICATION, UNBLOCKING, MOST_UNBLOCKING = 200, 50, 500
"""Points of priority."""

Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[float, Field(ge=0)]


class Call(Checked):
    protocolVersion: Literal[1]
    executionId: Name


class Priority(Checked):
    base: float = Field(ge=-(2**53), le=2**53)
    interactive: bool = False
    verification: bool = False


class Dependency(Checked):
    unblocksCount: Count = 0


class SlotRequest(Call):
    logicalAgentId: Name
    provider: Name
    """The client's own name for this server, so any will do."""
    model: str = Field(min_length=1, max_length=4096)
    inferenceRequestId: Name | None = None
    missionId: str | None = None
    assignmentId: str | None = None
    priority: Priority = Priority(base=0)
    dependency: Dependency = Dependency()
    estimatedInputTokens: Count | None = None
    maxOutputTokens: Count | None = None

    @property
    def points(self) -> float:
        bonus = LEVELS["interactive"] * self.priority.interactive + VERIFICATION * self.priority.verification
        return self.priority.base + bonus + min(UNBLOCKING * self.dependency.unblocksCount, MOST_UNBLOCKING)


class Subject(Checked):
    executionId: Name
    inferenceRequestId: Name


class Cancellation(Call, Subject):
    pass


class Lease(Checked):
    leaseId: Name
    ownerId: Name


class Admitted(Checked):
    inferenceRequestId: Name
    resourceId: Name
    lease: Lease


class Renewal(Call):
    admitted: Admitted


class TokensUsed(Checked):
    input: Count | None = None
    output: Count | None = None


class Outcome(Checked):
    state: Literal["COMPLETED", "FAILED", "CANCELLED", "INTERRUPTED"]
    usage: TokensUsed | None = None
    errorMessage: str | None = None


class Release(Renewal):
    outcome: Outcome


def check_version(body: Json) -> None:
    if (version := body.get("protocolVersion")) != VERSION or version is True:
        raise RequestError(f"protocolVersion should be the number {VERSION}.", code="PROTOCOL_MISMATCH")


def resource_id(model: str) -> str:
    """The protocol allows few characters, so a hash keeps apart the names that differ only in the others."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", model)[-64:].strip("-.")
    return f"{readable}.{hashlib.sha256(model.encode()).hexdigest()[:8]}"


def admitted_json(entry: Entry, owner: str) -> Json:
    return {
        "inferenceRequestId": entry.id,
        "resourceId": resource_id(entry.model),
        "logicalAgentId": entry.agent,
        "slot": entry.slot,
        "lease": {
            "ownerId": owner,
            "leaseId": entry.lease,
            "slot": entry.slot,
            "acquiredAtMs": entry.acquired,
            "expiresAtMs": entry.expires,
        },
    }


def standing_json(standing: Standing, owner: str) -> Json:
    entry = standing.entry
    if entry.state == RUNNING:
        return {"status": "admitted", "admitted": admitted_json(entry, owner)}
    if entry.state == QUEUED:
        return {"status": "queued", "inferenceRequestId": entry.id, "position": standing.position}
    return {"status": "terminal", "inferenceRequestId": entry.id, "state": entry.state}


def error_json(error: Exception, status: int) -> Json:
    code = getattr(error, "code", None)
    code = code if code in OWN_CODES else CODES.get(status, "MALFORMED_REQUEST")
    return {"kind": "error", "code": code, "message": str(error)}
