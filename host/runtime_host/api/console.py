"""The console: its static files, which need no key, its sampling defaults, and how it signs in."""

import asyncio
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response
from fastapi import Request as HttpRequest

from runtime_host.chat.defaults import interactive_sampling

from .holding import hold_model
from .http import json_response
from .passes import SECONDS, SESSION_PATH, Kind

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""With no trusted types, the browser itself refuses to turn any string into markup."""
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-cache",
}

router = APIRouter()


@cache
def _static() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


@router.api_route("/", methods=["GET", "HEAD"])
async def show_console() -> Response:
    return await show_file("index.html")


@router.get("/console/{name}")
async def show_file(name: str) -> Response:
    if name not in _static():
        raise HTTPException(404)
    return Response(_static()[name], headers=HEADERS, media_type=MEDIA_TYPES.get(name.rpartition(".")[2]))


@router.get("/console/chat/sampling")
async def show_sampling(http: HttpRequest, model: str | None = None) -> Response:
    """The fields that the console adds to a request for this model, unless the user sets them. It loads the model."""
    _, loaded = await hold_model(http, model)
    return json_response({} if loaded.locked else await asyncio.to_thread(interactive_sampling, loaded.worker))


@router.post("/admin/console/links")
async def make_link(http: HttpRequest) -> Response:
    """A token that signs one browser in, as `/#link=TOKEN`."""
    return _issue(http, "link")


@router.post(SESSION_PATH)
async def sign_in(http: HttpRequest) -> Response:
    """Trade a link's token, sent as the key, for a session's."""
    return _issue(http, "session")


@router.delete(SESSION_PATH)
async def sign_out() -> Response:
    """End the session whose token is sent as the key."""
    return Response(status_code=204)  # The guard has spent it.


def _issue(http: HttpRequest, kind: Kind) -> Response:
    answer = {"token": http.app.state.passes.issue(kind), "expires_in": SECONDS[kind]}
    return json_response(answer, 201, {"cache-control": "no-store"})
