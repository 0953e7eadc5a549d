"""Who may call. These are plain ASGI middleware, which leaves disconnects visible to the routes."""

import hmac
import ipaddress
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime_host.chat import RequestError
from runtime_host.serving.keys import ADMIN_KEY, admin_key

from .http import error_response
from .logs import Refuse
from .passes import Passes

OPEN_PATHS = re.compile(r"/health|/|/console/[\w.]+")
PORT = re.compile(r":\d*$")


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = ()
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
        """Notes the caller's key, which owns its receipts, and its tenant. A server with no key has one caller."""
        http.state.key = http.state.tenant = ""
        if http.scope["path"].startswith("/admin/"):
            if not (_offers(http, admin_key()) or self.passes.admit(bearer(http), http.method, http.scope["path"])):
                message = f"Send the admin key as `Authorization: Bearer KEY`. It is {ADMIN_KEY}, or else in admin.key."
                raise RequestError(message, code="invalid_admin_key", status=401)
        elif self.keys and not OPEN_PATHS.fullmatch(http.scope["path"]):
            if (key := _offers(http, *self.keys)) is None:
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise RequestError(message, code="invalid_api_key", status=401)
            http.state.key, http.state.tenant = key, self._tenants[key]
            http.state.visit.facts["key"] = self.keys.index(key) + 1

    @cached_property
    def passes(self) -> Passes:
        return Passes(admin_key)

    @cached_property
    def _tenants(self) -> dict[str, str]:
        """They reach receipts and the disk tier. Under the admin key, neither can be used to test a guess at a key."""
        secret = admin_key().encode(errors="replace")
        return {key: hmac.digest(secret, key.encode(), "sha256").hex() for key in self.keys}

    def _allows_host(self, name: str) -> bool:
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return True  # Nobody can point an address somewhere else.
        return name in ("localhost", *map(_name, self.hosts)) or "*" in self.hosts


def bearer(http: HttpRequest) -> str:
    scheme, _, credential = http.headers.get("authorization", "").partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else ""


def _offers(http: HttpRequest, *keys: str) -> str | None:
    """Which of them the request has. If it has two, that of `Authorization`."""
    for offered in filter(None, (bearer(http), http.headers.get("x-api-key"))):
        if known := [key for key in keys if hmac.compare_digest(offered.encode("latin-1"), os.fsencode(key))]:
            return known[0]
    return None


def _name(host: str) -> str:
    return PORT.sub("", host).strip("[]").lower()


class Guard:
    """Answers in the app's place when `check` raises RequestError."""

    def __init__(self, app: ASGIApp, check: Callable[[HttpRequest], None], refuse: Refuse = error_response) -> None:
        self._app, self._check, self._refuse = app, check, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            http = HttpRequest(scope)
            try:
                self._check(http)
            except RequestError as error:
                app = await self._refuse(http, error)
        await app(scope, receive, send)
