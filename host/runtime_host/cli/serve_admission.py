"""The admission service's part of `serve`."""

import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from .serve_access import access, base_url, listen

if TYPE_CHECKING:
    from fastapi import FastAPI

LEASE_SECONDS = 600
ADMISSION_FLAGS: dict[str, dict[str, Any]] = {
    "--admission-port": {
        "type": click.IntRange(0, 65535),
        "metavar": "PORT",
        "help": "Let agents lease slots of each model on this port. 0 takes any free port.",
    },
    "--admission-slots": {
        "type": click.IntRange(1, 1024),
        "metavar": "N",
        "show_default": "one for each lane",
        "help": "How many slots each model has.",
    },
    "--admission-lease": {
        "type": click.IntRange(1, 86_400),
        "metavar": "SECONDS",
        "show_default": str(LEASE_SECONDS),
        "help": "How long a lease lasts unless it is renewed.",
    },
    "--admission-ledger": {
        "type": click.Path(dir_okay=False, path_type=Path),
        "show_default": "in the data folder",
        "help": "The file that holds the leases, the queue and the tokens' hashes.",
    },
}


def open_admission(stack: ExitStack, flags: SimpleNamespace) -> Callable[["FastAPI"], list[socket.socket]]:
    """Takes the port and the ledger before any model loads. The result adds them to an app, and gives sockets."""
    if flags.admission_port is None:
        if flags.admission_slots or flags.admission_lease or flags.admission_ledger:
            raise click.UsageError("The other --admission flags need --admission-port.")
        return lambda app: []

    from runtime_host.serving.ledger import Ledger
    from runtime_host.spec import data_folder

    listener = stack.enter_context(listen(flags, "--admission-port"))
    ledger = stack.enter_context(closing(Ledger(flags.admission_ledger or data_folder() / "admission.sqlite3")))

    def attach(app: "FastAPI") -> list[socket.socket]:
        from runtime_host.api.admission import Desk, add_admission

        desk = Desk(app, ledger, flags.admission_slots, flags.admission_lease or LEASE_SECONDS)
        add_admission(app, stack.enter_context(closing(desk)), access(flags), listener.getsockname()[1])
        click.echo(f"Admission on {base_url(flags, listener)}", err=True)
        return [listener]

    return attach
