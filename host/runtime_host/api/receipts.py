"""Every route starts its reply through the Clerk, which writes the receipt when the reply ends."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic_core import from_json

from runtime_host.chat import Choice, Model, Occasion, Request, RequestError, Stream
from runtime_host.chat.checked import parse_json
from runtime_host.serving import Unavailable, Worker

from .http import Json, dumps, json_response

if TYPE_CHECKING:
    from runtime_host.serving.vault import Vault

SETTLING_SECONDS = 1
"""The first request has the cores to itself for this long, before the models' files are hashed."""

log = logging.getLogger(__name__)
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

    def receipt(self, exchange: Exchange, choices: list[Choice], ended: datetime, generation: int) -> Json:
        """All but its `contentHash`."""
        from runtime_host.chat import evidence
        from runtime_host.documents.openpond import value_hash
        from runtime_host.documents.receipts import VERSION

        model, stream = exchange.model, exchange.stream
        output = exchange.output(stream) if exchange.output else [*map(evidence.said, choices)]
        steerer = model.steerer(exchange.request)
        files = {"model": model.worker.model, **self._files}
        files |= {"adapter": model.adapter_source, "profile": steerer.file if steerer else None}
        return {
            "schemaVersion": VERSION,
            "id": exchange.id,
            "endpoint": exchange.endpoint,
            "status": stream.status,
            "completedAt": ended.isoformat(),
            "requestHash": evidence.request_hash(parse_json(exchange.body)),
            "outputHash": value_hash(output),
            **evidence.reply_facts(model, exchange.request, stream.writers),
            **evidence.setup_facts(model),
            "lockHash": self._lock_hash,
            "engineGeneration": generation,
            "sources": {name: file and str(file) for name, file in files.items()},
        }


class Archivist(Clerk):
    """Keeps the `most` newest receipts for `days`. A thread of its own does the work, in the order of asking."""

    def __init__(self, models: Iterable[Model], most: int, days: float, *files: Path | None) -> None:
        super().__init__(*files)
        self._most, self._days = most, days
        self._running: set[tuple[str, str]] = set()
        self._generations: WeakKeyDictionary[Worker, tuple[int, int]] = WeakKeyDictionary()
        self._opened: Vault | None = None
        self._complaint = ""
        self._needed = threading.Event()
        self._thread = ThreadPoolExecutor(1, "receipts")
        self._thread.submit(self._needed.wait, SETTLING_SECONDS)
        for model in models:
            self._thread.submit(self._generation, model).add_done_callback(self._complain)

    def follow(self, exchange: Exchange) -> None:
        def end(stream: Stream) -> None:
            self._running.remove(place)
            choices = [writer.whole() for writer in stream.writers]
            self._ask(self._keep, exchange, choices, datetime.now(UTC)).add_done_callback(self._complain)

        self._running.add(place := (exchange.key, exchange.id))
        exchange.stream.on_end.append(end)

    async def find(self, key: str, reply_id: str) -> Json:
        if (key, reply_id) in self._running:
            raise RequestError("This reply has not ended yet.", code="reply_in_progress", status=409)
        receipt: Json | None = await asyncio.wrap_future(self._ask(self._read, key, reply_id))
        if receipt is None:
            kept = (
                f"The newest {self._most:,} are kept for {self._days:g} days, each for the key that made its request."
            )
            raise RequestError(f"There is no such receipt. {kept}", code="receipt_not_found", status=404)
        return receipt

    def close(self) -> None:
        """Returns once every receipt has been written."""
        self._ask(lambda: self._opened.close() if self._opened else None)
        self._thread.shutdown()

    def _ask(self, work: Callable[..., object], *arguments: object) -> Future[Any]:
        self._needed.set()
        return self._thread.submit(work, *arguments)

    def _generation(self, model: Model) -> int:
        """Each restart begins another."""
        worker, restarts = model.worker, model.worker.restarts
        if self._generations.get(worker, (None,))[0] != restarts:
            from runtime_host.chat.evidence import setup_facts

            name = setup_facts(model)["modelHash"] or ""
            self._generations[worker] = restarts, self._using(lambda vault: vault.next_generation(name))
        return self._generations[worker][1]

    def _keep(self, exchange: Exchange, choices: list[Choice], ended: datetime) -> None:
        receipt = dumps(self.receipt(exchange, choices, ended, self._generation(exchange.model)))
        self._using(lambda vault: vault.put(exchange.key, exchange.id, receipt.encode()))

    def _read(self, key: str, reply_id: str) -> Json | None:
        """Few receipts are ever read, so this is where each gets its `contentHash`."""
        from runtime_host.documents.openpond import sealed

        found = self._using(lambda vault: vault.get(key, reply_id))
        return sealed(from_json(found)) if found else None

    def _using(self, work: Callable[["Vault"], Any]) -> Any:
        from runtime_host.serving.vault import FAULTS, Vault, vault_file

        try:
            self._opened = self._opened or Vault(vault_file(), self._most, self._days * 86400)
            return work(self._opened)
        except FAULTS as error:
            reason = getattr(error, "strerror", None) or str(error) or "a receipt is damaged"
            raise Unavailable(
                f"Receipts cannot be kept in {vault_file()}: {reason}.", "receipts_unavailable"
            ) from error

    def _complain(self, done: Future[Any]) -> None:
        """Replies go on without receipts, and each new cause is logged once."""
        if (error := done.exception()) and str(error) != self._complaint:
            self._complaint = str(error)
            log.error(self._complaint, exc_info=None if isinstance(error, Unavailable) else error)


async def start(
    http: HttpRequest, reply_id: str, model: Model, request: Request, output: Output | None = None
) -> Stream:
    """`Model.start` for the tenant, metered and with a receipt to come. A request keeps an occasion that it has."""
    clerk: Clerk = http.app.state.clerk
    occasion = {} if "occasion" in request.model_fields_set else {"occasion": clerk.occasion()}
    path, state = http.scope["route"].path, http.state
    request = request.model_copy(update={"tenant": state.tenant, **occasion})
    stream = await model.start(request)
    http.app.state.meter.follow(state.visit, model.worker.model, stream)
    state.visit.facts["reply_id"] = reply_id
    clerk.follow(Exchange(state.key, reply_id, path, state.body, model, request, stream, output))
    return stream


@router.get("/{reply_id}")
async def show_receipt(http: HttpRequest, reply_id: str) -> Response:
    receipt = await http.app.state.clerk.find(http.state.key, reply_id)
    return json_response(receipt, headers={"cache-control": "no-store"})
