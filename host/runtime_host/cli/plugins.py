"""`runtime-host plugins`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plugins(as_json: bool) -> None:
    """List the backends, and whether each can run here."""
    with redirect_stdout(sys.stderr):  # A plugin may print as it is imported.
        rows = _rows()
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return

    from rich.console import Console
    from rich.table import Column, Table

    table = Table(Column("backend", no_wrap=True), "priority", "reads", Column("status", overflow="fold"), box=None)
    for row in rows:
        status = "usable" if row["usable"] else row["reason"]
        table.add_row(row["name"], str(row["priority"]), ", ".join(row["runtime_classes"]), status)
    Console(markup=False).print(table)


def _rows() -> list[dict[str, Any]]:
    from runtime_host.routing import discover

    return [
        {
            "name": listing.name,
            "plugin": listing.plugin,
            "priority": listing.priority,
            "runtime_classes": sorted(listing.runtime_classes),
            "usable": (verdict := listing.probe()) is True,
            "reason": None if verdict is True else verdict,
        }
        for listing in discover()
    ]
