"""`/admin/backends`: what is installed, whether it can run here, and its verification records."""

import asyncio
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from runtime_host import routing
from runtime_host.serving import Unavailable
from runtime_host.spec import cache_folder
from runtime_host.verify.records import Record

from .http import Json, json_response

PROBE_SECONDS = 60

router = APIRouter()
_probing = threading.Lock()


@router.get("/admin/backends")
async def list_backends(http: HttpRequest) -> Response:
    serving = {name: model.worker.wait().record for name, model in http.app.state.models.loaded().items()}
    return await asyncio.to_thread(_answer, serving)


def _answer(serving: Json) -> Response:
    """Records that are in use come first."""
    with _probing:
        backends = _probe()
    records = sorted(_records(serving), key=lambda record: not record["models"])
    rows = [row | {"records": [each for each in records if each["backend"] == row["name"]]} for row in backends]
    return json_response({"data": rows})


@cache
def _probe() -> list[Json]:
    """In a process of its own, since a probe may import torch, or crash."""
    try:
        line = [sys.executable, "-P", "-m", routing.__name__]
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS, check=True)
        return list(json.loads(done.stdout.splitlines()[-1]))
    except (subprocess.SubprocessError, OSError, ValueError, IndexError):
        raise Unavailable("A plugin failed as it was probed. Run `runtime-host plugins` to see how.") from None


def _records(serving: Json) -> Iterator[Json]:
    """A damaged one counts as absent, as it does when a model loads."""
    for file in sorted((cache_folder() / "records").glob("*.json")):
        with suppress(OSError, ValueError):
            record = Record.model_validate_json(file.read_bytes())
            identity = record.model_dump(exclude={"checks"})
            models = [name for name, used in serving.items() if used == identity]
            yield record.model_dump() | {"path": str(file), "models": models}
