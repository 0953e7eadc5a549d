"""For the commands that manage a running server."""

import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click

from .output import harmless

PATIENCE_SECONDS = 10


def server_flags(command: Callable[..., None]) -> Callable[..., None]:
    port = click.option(
        "--port", type=click.IntRange(1, 65535), default=8000, show_default=True, help="The server's port."
    )
    return port(click.option("--host", default="127.0.0.1", show_default=True, help="The server's address.")(command))


def ask_server(host: str, port: int, method: str, path: str, *fields: str) -> dict[str, Any]:
    """Those fields of its answer. The admin key is found where the server keeps it."""
    from http.client import HTTPConnection, HTTPException

    from runtime_host.serving.keys import ADMIN_KEY, admin_key

    place = f"{host}:{port}"
    try:
        with closing(HTTPConnection(host, port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request(method, path, headers={"authorization": f"Bearer {admin_key()}"})
            answer = json.load(response := connection.getresponse())
        if response.status < 300:
            return {name: answer[name] for name in fields}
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
