"""`runtime-host ps`."""

import json
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

import click

from .checking import JSON_FLAG
from .options import examples
from .output import harmless, in_bytes, note, table

PATIENCE_SECONDS = 10
HEADINGS = "MODEL", "PHASE", ">MEMORY", ">OPEN", ">WAITING", ">ACTIVE FOR", ">COST", "NOTE"
STOPS = {
    "explicit_stop": "stopped until it is activated",
    "cap_reached": "its cap is reached",
    "idle_timeout": "was idle",
    "evicted": "made room for another",
}


@click.command(epilog=examples("ps", "ps --port 8080 --json"))
@click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True, help="The server's port.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The server's address.")
@JSON_FLAG
def ps(port: int, host: str, as_json: bool) -> None:
    """Show a running server's models: which are loaded, their memory and requests, and their active time."""
    listing = _fetch(host, port)
    if as_json:
        click.echo(json.dumps(listing, indent=2))
        return
    table(HEADINGS, map(_row, listing["data"]))
    used, limit = (in_bytes(listing["memory"][name]) for name in ("usedBytes", "limitBytes"))
    note(f"The models hold {used} of {limit}.{' The server is shutting down.' * listing['draining']}")
    if not listing["data"]:
        note("`runtime-host pull MODEL` adds one.")


def _fetch(host: str, port: int) -> Any:
    from http.client import HTTPConnection, HTTPException

    from runtime_host.api.guards import ADMIN_KEY, admin_key

    place = f"{host}:{port}"
    try:
        with closing(HTTPConnection(host, port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("GET", "/admin/models", headers={"authorization": f"Bearer {admin_key()}"})
            answer = json.load(response := connection.getresponse())
        if response.status == 200:
            return {name: answer[name] for name in ("data", "memory", "draining")}
        problem = f"{place} answers: {harmless(answer['error']['message'])}"
    except TimeoutError:
        problem = f"{place} has not answered in {PATIENCE_SECONDS} seconds. It may still be loading its models."
    except OSError as error:
        problem = f"No server answers on {place}: {error.strerror or error}. Start one, or give its --port."
    except (HTTPException, ValueError, LookupError, TypeError):
        problem = f"{place} is not a runtime-host server. Give its --host and --port."
    else:
        if response.status == 401:
            problem = f"{place} has another admin key. Set {ADMIN_KEY} to it, or use the server's RUNTIME_HOST_HOME."
    raise click.ClickException(problem)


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
