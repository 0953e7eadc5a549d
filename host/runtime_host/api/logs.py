"""One JSON line for each request, under an id that its reply carries. Nothing from a body or a key is written."""

import json
import logging
import re
import secrets
import select
import time
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime_host.serving import Unavailable

ID_HEADERS = ("x-request-id", "request-id")
"""OpenAI's SDK reads the first, and Anthropic's the second."""
GIVEN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
CLIENT_LEFT = 499
NO_ROUTE = "none"

log = logging.getLogger("runtime_host.requests")
_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

Refuse = Callable[[HttpRequest, Exception], Awaitable[Response]]


@dataclass(slots=True)
class Visit:
    """A request, as its line will tell it. Routes find it as `http.state.visit`."""

    id: str
    began: float = field(default_factory=time.monotonic)
    status: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Only numbers and the server's own words belong here."""


class Observer:
    """Gives each request its id, tells `count` its route and status, and has `refuse` answer for a route's bug."""

    def __init__(self, app: ASGIApp, count: Callable[[str, int], None], refuse: Refuse) -> None:
        self._app, self._count, self._refuse = app, count, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        visit = Visit(given if GIVEN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}")
        scope.setdefault("state", {})["visit"] = visit
        outer = _request_id.set(visit.id)

        def marking(message: Message) -> Awaitable[None]:
            if visit.status is None:
                visit.status = message["status"]
                message["headers"] = [*message["headers"], *((name.encode(), visit.id.encode()) for name in ID_HEADERS)]
            return send(message)

        try:
            await self._app(scope, receive, marking)
        except Exception:
            log.exception("The request failed on a bug.")
            if visit.status is None:
                bug = Unavailable(
                    f"The server has a bug. Its log has the trace, under {visit.id}.", "internal_error", 500
                )
                await (await self._refuse(HttpRequest(scope), bug))(scope, receive, marking)
        finally:
            self._record(scope, visit)
            _request_id.reset(outer)

    def _record(self, scope: Scope, visit: Visit) -> None:
        """It names the route's pattern, since a path may hold anything. Polls are logged only at the debug level."""
        route = scope["route"].path if "route" in scope else NO_ROUTE
        status = visit.status or CLIENT_LEFT
        if status >= 500 and visit.facts.get("outcome") == "cancelled":
            status = CLIENT_LEFT
        self._count(route, status)
        polled = scope["method"] in ("GET", "HEAD", "OPTIONS") and status < 400
        level = logging.WARNING if status >= 500 else logging.DEBUG if polled else logging.INFO
        if log.isEnabledFor(level):
            client, spent = scope.get("client"), milliseconds(time.monotonic() - visit.began)
            facts = {"method": scope["method"], "route": route, "status": status, "ms": spent}
            log.log(level, "request", extra={"facts": facts | {"client": client and client[0]} | visit.facts})


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)


class _Lines(logging.Handler):
    """Drops lines, and later says how many, where a pipe that nobody reads would otherwise stop the server."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            "request_id": _request_id.get(),
            **getattr(record, "facts", {}),
            "trace": record.exc_info and record.exc_info[1] and _trace(record.exc_info[1]),
            "lines_dropped": self._dropped or None,
        }
        text = json.dumps({name: value for name, value in line.items() if value is not None}, separators=(",", ":"))
        self._dropped = 0 if _written(f"{text}\n".encode()) else self._dropped + 1


def _written(line: bytes) -> bool:
    try:
        with open(2, "wb", closefd=False) as stderr:
            return bool(select.select([], [stderr], [], 0)[1] and stderr.write(line))
    except OSError:
        return False


def _trace(error: BaseException) -> str:
    """Without the exception's message, which may quote a prompt."""
    return f"Traceback:\n{''.join(traceback.format_tb(error.__traceback__, -20))}{type(error).__name__}"


def start_logs(level: str) -> None:
    """From now on this process logs JSON lines on stderr: ours from `level` up, and the libraries' warnings."""
    logging.basicConfig(
        handlers=[_Lines()], level=max(logging.WARNING, logging.getLevelName(level.upper())), force=True
    )
    logging.getLogger("runtime_host").setLevel(level.upper())
