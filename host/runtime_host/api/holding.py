"""How a route gets its model and keeps it loaded, and how a server that is ending lets its requests finish."""

import asyncio
import logging
from contextlib import ExitStack

from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime_host.chat import Catalogue, Model
from runtime_host.serving import Unavailable

from .http import error_response
from .streaming import unless_disconnected

WATCHING = ("/admin/", "/metrics")
"""What can still be read during a drain."""
log = logging.getLogger(__name__)


async def hold_model(http: HttpRequest, name: object) -> tuple[str, Model]:
    """The model that a request names, loaded if need be. It stays until the response has been sent, or has failed.

    Call it once the body has been read. Raises RequestError or Unavailable.
    """
    models: Catalogue = http.app.state.models
    name, resident = await models.find(name)
    if not resident.enter():
        await unless_disconnected(resident.wait(), http.receive)
    return name, models.held(name, resident, http.scope["held"])


class Drain:
    def __init__(self) -> None:
        self.seconds: float = 0
        self.begun, self.open = False, 0
        self.finished = asyncio.Event()

    def begin(self) -> None:
        """A second call ends it at once."""
        if self.begun:
            self.finished.set()
            return
        self.begun = True
        log.info("Draining: %d open requests have up to %g seconds.", self.open, self.seconds)
        asyncio.get_running_loop().call_later(self.seconds, self.finished.set)
        self.count(0)

    def count(self, change: int) -> None:
        self.open += change
        if self.begun and not self.open:
            self.finished.set()


class Holding:
    """Middleware that counts the open requests, and lets go of what each held."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app, self._drain = app, drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"].startswith(WATCHING)):
            await self._app(scope, receive, send)
        elif self._drain.begun:
            refusal = Unavailable("The server is shutting down.", "shutting_down", 503, 1)
            response = await error_response(HttpRequest(scope), refusal)
            response.headers["connection"] = "close"
            await response(scope, receive, send)
        else:
            with ExitStack() as scope["held"]:
                self._drain.count(1)
                scope["held"].callback(self._drain.count, -1)
                await self._app(scope, receive, send)
