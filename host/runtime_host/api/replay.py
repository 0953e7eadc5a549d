"""Answer a receipt's request again, through the server's own routes and with no socket."""

import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path

from starlette.types import Message

from runtime_host.chat import Catalogue, Occasion, RequestError
from runtime_host.documents.openpond import sealed
from runtime_host.documents.receipts import Receipt
from runtime_host.serving import Unavailable

from .app import create_app
from .guards import Access
from .http import Json
from .receipts import Clerk, Exchange


class _Understudy(Clerk):
    """Gives the request the receipt's seed and time, and stops the reply where the receipt's stopped."""

    exchange: Exchange | None = None

    def __init__(self, receipt: Receipt, *files: Path | None) -> None:
        super().__init__(*files)
        self._receipt = receipt

    def occasion(self) -> Occasion:
        return Occasion(int(self._receipt.samplingSeed), datetime.fromisoformat(self._receipt.renderedAt.upper()))

    def follow(self, exchange: Exchange) -> None:
        self.exchange, choices = exchange, enumerate(self._receipt.choices)
        exchange.stream.cut({index: choice.tokens for index, choice in choices if choice.finishReason is None})


async def replay(receipt: Receipt, body: Json, models: Catalogue, *files: Path | None) -> Receipt:
    """The receipt of a second run. `files` are the Clerk's. Raises RequestError if the body is refused."""
    clerk = _Understudy(receipt, *files)
    arriving: asyncio.Queue[Message] = asyncio.Queue()
    arriving.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    answer = bytearray()

    async def send(message: Message) -> None:
        answer.extend(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": receipt.endpoint, "query_string": b"", "headers": []}
    await create_app(models, Access(), clerk)(scope, arriving.get, send)
    if not (exchange := clerk.exchange):
        raise RequestError(f"The request is refused at {receipt.endpoint}. {json.loads(answer)['error']['message']}")
    if exchange.stream.status == "failed":
        raise Unavailable(f"The replay failed. {exchange.stream.failure}")
    choices = [writer.whole() for writer in exchange.stream.writers]
    return Receipt.model_validate(sealed(clerk.receipt(exchange, choices, datetime.now(UTC), 1)))
