"""Every route starts its reply through the Clerk, which writes the receipt when the reply ends."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host.chat import Model, Occasion, Request, RequestError, Stream

from .http import Json, json_response

router = APIRouter(prefix="/v1/receipts")

Output = Callable[[Stream], object]


class Exchange(NamedTuple):
    """A request and its reply."""

    key: str
    id: str
    endpoint: str
    body: bytes
    model: Model
    request: Request
    stream: Stream
    output: Output | None
    """What the reply says, if that is not text."""


class Clerk:
    """Makes receipts, and keeps none."""

    def __init__(self, chat_template: Path | None = None, lock: Path | None = None) -> None:
        self._files = {"chatTemplate": chat_template, "lock": lock}
        self._lock_hash = None
        if lock:
            from runtime_host.documents import read_lock

            self._lock_hash = read_lock(lock).inference_id.removeprefix("sha256:")

    def occasion(self) -> Occasion:
        return Occasion.now()

    def follow(self, exchange: Exchange) -> None:
        """Called before any of the reply has been written."""

    async def find(self, key: str, reply_id: str) -> Json:
        raise RequestError("This server keeps no receipts.", code="receipts_off", status=404)


async def start(
    http: HttpRequest, reply_id: str, model: Model, request: Request, output: Output | None = None
) -> Stream:
    """`Model.start`, with a receipt to come. The request keeps an occasion that it was given."""
    clerk: Clerk = http.app.state.clerk
    if "occasion" not in request.model_fields_set:
        request = request.model_copy(update={"occasion": clerk.occasion()})
    stream = await model.start(request)
    path, state = http.scope["route"].path, http.state
    clerk.follow(Exchange(state.key, reply_id, path, state.body, model, request, stream, output))
    return stream


@router.get("/{reply_id}")
async def show_receipt(http: HttpRequest, reply_id: str) -> Response:
    receipt = await http.app.state.clerk.find(http.state.key, reply_id)
    return json_response(receipt, headers={"cache-control": "no-store"})
