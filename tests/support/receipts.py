"""Receipts as a client sees them."""

import hashlib
import json
from contextlib import closing

import rfc8785

from .servers import command, eventually


def digest(value):
    """openpond's hash of a value with no numeric keys."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def sealed(receipt):
    rest = {name: value for name, value in receipt.items() if name != "contentHash"}
    return rest | {"contentHash": digest(rest)}


def id_in(line):
    """Of a whole reply, or the first event of a stream."""
    first = json.loads(line.removeprefix(b"data: "))
    return (first.get("response") or first.get("message") or first)["id"]


def fetch(server, reply_id):
    def ended():
        status, receipt = server.call(f"/v1/receipts/{reply_id}")
        assert status in (200, 409), receipt
        return status == 200 and receipt

    return eventually(ended)


def answered(server, path, body, events=None):
    """The receipt of a request. With `events`, the client hangs up after so many."""
    with closing(server.send(path, body)) as connection, closing(connection.getresponse()) as response:
        assert response.status == 200, response.read()
        lines = (line for line in response if line.startswith((b"{", b"data: ")))
        first, *_ = lines if events is None else [next(lines) for _ in range(events)]
    return fetch(server, id_in(first))


def replayed(folder, receipt, body, *flags, **variables):
    (folder / "receipt.json").write_text(json.dumps(receipt))
    (folder / "request.json").write_bytes(body if isinstance(body, bytes) else json.dumps(body).encode())
    done = command(
        "receipt", "replay", folder / "receipt.json", "--request", folder / "request.json", *flags, **variables
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def changed_fields(done):
    return [each["field"] for each in json.loads(done.stdout)["differences"]]


def sample():
    hashes = "request", "prompt", "settings", "output", "model", "runtime", "kernelRecord", "adapter"
    parts = {f"{name}Hash": digest(name) for name in ("weights", "config", "tokenizer", "template")}
    runtime = {"version": "1", "backend": "b", "arithmeticId": "a", "sourceHash": digest(1), "packagesHash": digest(2)}
    return sealed(
        {
            "schemaVersion": "runtime-host.receipt.v1",
            "id": "chatcmpl-1",
            "endpoint": "/v1/chat/completions",
            "status": "completed",
            "renderedAt": "2026-01-31T12:00:00.5+01:00",
            "completedAt": "2026-01-31T11:00:01Z",
            **{f"{name}Hash": digest(name) for name in hashes},
            "samplingSeed": str(2**64 - 1),
            "choices": [{"finishReason": "stop", "tokens": 3, "tokensHash": digest([1, 2, 3]), "logprobsHash": None}],
            "model": {"runtimeClass": "safetensors", **parts},
            "profileHash": None,
            "lockHash": None,
            "options": {"quantize": "q8_0", "kvCache": None, "context": 512, "delegate": None},
            "runtime": runtime,
            "engineGeneration": 1,
            "cacheNamespace": digest(""),
            "exact": True,
            "sources": {"model": "m", "chatTemplate": None, "lock": None, "adapter": "a", "profile": None},
        }
    )
