"""How the `check` commands report."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

JSON_FLAG = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def reporting(file: Path, as_json: bool) -> Iterator[dict[str, Any]]:
    """Print the facts that the body gathers about a valid document, or else all of its errors."""
    from runtime_host.documents import DocumentError

    facts: dict[str, Any] = {}
    try:
        yield facts
    except DocumentError as error:
        if as_json:
            errors = [{"path": place, "message": cause} for place, cause in error.problems]
            click.echo(json.dumps({"file": str(error.file), "ok": False, "errors": errors}, indent=2))
        elif error.problems[1:]:
            click.echo("\n".join(f"{error.file}: {problem}" for problem in error.problems))
            raise click.ClickException(
                f"{error.file} has {len(error.problems)} errors. The first: {error.problems[0]}"
            ) from error
        raise
    if as_json:
        click.echo(json.dumps({"file": str(file), "ok": True, "errors": [], **facts}, indent=2))
        return
    click.echo(f"{file}: ok")
    for name, value in facts.items():
        for line in value if isinstance(value, list) else [value]:
            click.echo(f"  {name}: {line}")
