"""How a route gets its model, and keeps it loaded."""

from contextlib import ExitStack

from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime_host.chat import Catalogue, Model


async def hold_model(http: HttpRequest, name: object) -> tuple[str, Model]:
    """The model that a request names, loaded if need be. It stays until the response has been sent, or has failed.

    Call it once the body has been read. Raises RequestError or Unavailable.
    """
    models: Catalogue = http.app.state.models
    name = models.served_name(name)
    return name, models[name]


class Holding:
    """Middleware that lets go of what a request held."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope["held"]:
            await self._app(scope, receive, send)
