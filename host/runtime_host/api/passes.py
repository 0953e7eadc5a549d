"""What the console holds in place of the admin key: a link that works once, and the session that it is traded for."""

import hmac
import os
import secrets
import time
from collections.abc import Callable
from typing import Literal

Kind = Literal["link", "session"]

SESSION_PATH = "/admin/console/session"
SECONDS: dict[Kind, int] = {"link": 15 * 60, "session": 24 * 3600}
OPENS: dict[Kind, set[tuple[str, str]]] = {
    "link": {("POST", SESSION_PATH)},
    "session": {
        ("DELETE", SESSION_PATH),
        ("GET", "/admin/backends"),
        ("GET", "/admin/models"),
        ("POST", "/admin/models"),
        ("GET", "/admin/stats"),
    },
}
MOST_PASSES = 1000


class Passes:
    """They are kept in memory, hashed under the admin key, so a restart or a new key ends them all."""

    def __init__(self, admin_key: Callable[[], str]) -> None:
        self._admin_key = admin_key
        self._issued: dict[bytes, tuple[Kind, float]] = {}

    def issue(self, kind: Kind) -> str:
        token, now = secrets.token_urlsafe(24), time.time()
        live = [(digest, held) for digest, held in self._issued.items() if held[1] > now]
        self._issued = dict([*live[1 - MOST_PASSES :], (self._digest(token), (kind, now + SECONDS[kind]))])
        return token

    def admit(self, token: str, method: str, path: str) -> bool:
        """A link is spent by this, and so is a session that signs out."""
        held = self._issued.get(digest := self._digest(token))
        if not held or held[1] <= time.time() or (method, path) not in OPENS[held[0]]:
            return False
        if path == SESSION_PATH:
            del self._issued[digest]
        return True

    def _digest(self, token: str) -> bytes:
        return hmac.digest(os.fsencode(self._admin_key()), token.encode(), "sha256")
