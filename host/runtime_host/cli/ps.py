"""`runtime-host ps`."""

import json
from datetime import UTC, datetime
from typing import Any

import click

from .checking import JSON_FLAG
from .options import examples
from .output import in_bytes, note, table
from .remote import ask_server, server_flags

HEADINGS = "MODEL", "PHASE", ">MEMORY", ">OPEN", ">WAITING", ">ACTIVE FOR", ">COST", "NOTE"
STOPS = {
    "explicit_stop": "stopped until it is activated",
    "cap_reached": "its cap is reached",
    "idle_timeout": "was idle",
    "evicted": "made room for another",
}


@click.command(epilog=examples("ps", "ps --port 8080 --json"))
@server_flags
@JSON_FLAG
def ps(port: int, host: str, as_json: bool) -> None:
    """Show a running server's models: which are loaded, their memory and requests, and their active time."""
    listing = ask_server(host, port, "GET", "/admin/models", "data", "memory", "draining")
    if as_json:
        click.echo(json.dumps(listing, indent=2))
        return
    table(HEADINGS, map(_row, listing["data"]))
    used, limit = (in_bytes(listing["memory"][name]) for name in ("usedBytes", "limitBytes"))
    note(f"The models hold {used} of {limit}.{' The server is shutting down.' * listing['draining']}")
    if not listing["data"]:
        note("`runtime-host pull MODEL` adds one.")


def _row(model: dict[str, Any]) -> list[object]:
    usage, cost = model["usage"], ""
    if usage["chargedUsd"] is not None:
        cost = f"${float(usage['chargedUsd']):.4f}" + (f" of ${cap}" if (cap := usage["customerCapUsd"]) else "")
    if expiry := usage["idleExpiresAt"]:
        remark = f"unloads in {_duration((datetime.fromisoformat(expiry) - datetime.now(UTC)).total_seconds())}"
    else:
        remark = model["availability"]["message"] or STOPS.get(usage["stopReason"], "")
    return [
        model["id"],
        model["phase"] if model["state"] != "unavailable" or model["phase"] == "failed" else "unavailable",
        in_bytes(model["memoryBytes"]) if model["memoryBytes"] else "",
        model["activeRequests"],
        model["waitingRequests"],
        _duration(usage["quantityMillis"] / 1000) if usage["startedAt"] else "",
        cost,
        remark,
    ]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
