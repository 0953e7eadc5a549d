"""Where `serve` listens, and who may call it."""

import ipaddress
import os
import socket
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from runtime_host.api import Access


class Key(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """One key a line. Split at spaces, a phrase would become several weak keys."""
        return [*filter(str.strip, rv.splitlines())] or [rv]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not (key := str(value).removeprefix("\ufeff").strip()):
            raise click.UsageError("--api-key is empty.")
        if not key.isprintable():
            raise click.UsageError("--api-key holds a character that no header can carry.")
        return key


ACCESS_FLAGS: dict[str, dict[str, Any]] = {
    "--port": {"type": click.IntRange(0, 65535), "default": 8000, "help": "0 takes any free port."},
    "--host": {"default": "127.0.0.1", "help": "Any address but loopback needs --api-key."},
    "--api-key": {
        "type": Key(),
        "metavar": "KEY",
        "multiple": True,
        "envvar": "RUNTIME_HOST_API_KEY",
        "help": "Require this key, or one of several. Each has its own cache and receipts.",
    },
    "--allow-host": {"metavar": "NAME", "multiple": True, "help": "Also answer requests for this host name."},
    "--allow-origin": {"metavar": "URL", "multiple": True, "help": "Let web pages from this origin call the server."},
    "--log-level": {
        "type": click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        "default": "info",
        "help": "info logs a line for each request, and debug also for each GET.",
    },
}


def listen(flags: SimpleNamespace, flag: str = "--port") -> socket.socket:
    """Connections made while the models load wait in the socket's queue."""
    host, port, guarded = flags.host, getattr(flags, flag[2:].replace("-", "_")), bool(flags.api_key)
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"--host {host} is not an address: {error}") from error
    if not guarded and not ipaddress.ip_address(address[0]).is_loopback:
        raise click.UsageError(f"--host {host} lets other machines in, so it needs --api-key.")
    try:
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise click.ClickException(f"Cannot listen on {host}:{port}: {reason}. Change {flag} or --host.") from error


def access(flags: SimpleNamespace) -> "Access":
    from runtime_host.api import Access

    origins = [origin.rstrip("/").lower() for origin in flags.allow_origin]
    return Access(flags.api_key, (flags.host, *flags.allow_host), origins)


def base_url(flags: SimpleNamespace, listener: socket.socket) -> str:
    return f"http://{f'[{flags.host}]' if ':' in flags.host else flags.host}:{listener.getsockname()[1]}"
