"""Who may call. These are plain ASGI middleware, which leaves disconnects visible to the routes."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime_host.chat import RequestError

from .http import error_response

OPEN_PATHS = ("/health",)
PORT = re.compile(r":\d*$")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def check_source(self, http: HttpRequest) -> None:
        """A web page can reach loopback from its own origin, or by pointing a name that it owns at it."""
        host, origin = http.headers.get("host", "localhost").lower(), http.headers.get("origin")
        if not self._allows_host(name := _name(host)):
            message = f"The host {name[:200]!r} is not allowed. Start the server with --allow-host to allow it."
            raise RequestError(message, code="host_not_allowed", status=403)
        if origin not in (None, f"http://{host}", f"https://{host}", *self.origins) and "*" not in self.origins:
            message = f"The origin {origin!r:.200} is not allowed. Start the server with --allow-origin to allow it."
            raise RequestError(message, code="origin_not_allowed", status=403)

    def check_key(self, http: HttpRequest) -> None:
        """Notes the caller's key, which owns its receipts. A server with no key has one caller."""
        http.state.key = self.api_key or ""
        if self.api_key is None or http.scope["path"] in OPEN_PATHS:
            return
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in offered):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise RequestError(message, code="invalid_api_key", status=401)

    def _allows_host(self, name: str) -> bool:
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return True  # Nobody can point an address somewhere else.
        return name in ("localhost", *map(_name, self.hosts)) or "*" in self.hosts


def _name(host: str) -> str:
    return PORT.sub("", host).strip("[]").lower()


class Guard:
    """Answers in the app's place when `check` raises RequestError."""

    def __init__(self, app: ASGIApp, check: Callable[[HttpRequest], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            http = HttpRequest(scope)
            try:
                self._check(http)
            except RequestError as error:
                app = await error_response(http, error)
        await app(scope, receive, send)
