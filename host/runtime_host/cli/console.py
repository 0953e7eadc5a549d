"""`runtime-host console`, and what `serve` says of the console."""

import json
import sys
from typing import TYPE_CHECKING

import click

from .checking import JSON_FLAG
from .options import examples
from .output import note
from .remote import ask_server, server_flags

if TYPE_CHECKING:
    from runtime_host.api.passes import Passes


@click.command(epilog=examples("console", "console --port 8080"))
@server_flags
@JSON_FLAG
def console(port: int, host: str, as_json: bool) -> None:
    """Print a link that signs a browser in to a running server's console."""
    token, seconds = ask_server(host, port, "POST", "/admin/console/links", "token", "expires_in").values()
    link = f"{_address(host, port)}#link={token}"
    if as_json:
        click.echo(json.dumps({"link": link, "expires_in": seconds}, indent=2))
    else:
        click.echo(link)
        note(f"It works once, within {seconds // 60} minutes.")


def invite(host: str, port: int, passes: "Passes") -> None:
    """Only a terminal gets a link, since a log must hold no credential."""
    if sys.stderr.isatty():
        way_in = f"#link={passes.issue('link')} (it works once; `runtime-host console` prints another)"
    else:
        way_in = " (`runtime-host console` prints a link that signs in)"
    click.echo(f"Console: {_address(host, port)}{way_in}", err=True)


def _address(host: str, port: int) -> str:
    """An address that means "any" is not one that a browser can open."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"
