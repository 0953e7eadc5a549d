"""`runtime-host pull`."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from .checking import JSON_FLAG
from .options import SMALL_MODEL, examples
from .output import in_bytes, note


@click.command(epilog=examples(f"pull {SMALL_MODEL}", "pull org/model-GGUF:Q4_K_M"))
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--update", is_flag=True, help="Ask the hub for the newest revision, even if an older one is here.")
@JSON_FLAG
def pull(models: Sequence[str], update: bool, as_json: bool) -> None:
    """Download models, so that they run with no network. Each one's path goes to standard output."""
    from runtime_host.routing import resolve

    rows = []
    for model in models:
        path = resolve(model, update).path
        rows.append({"model": model, "path": str(path), "bytes": (size := _bytes(path))})
        if not as_json:
            note(f"{model} is here ({in_bytes(size)}).")
            click.echo(path)
    if as_json:
        click.echo(json.dumps(rows, indent=2))


def _bytes(path: Path) -> int:
    from runtime_host.routing.gguf_repos import PART

    def model_of(file: Path) -> str:
        return PART.sub("", file.name)

    files = (
        path.iterdir()
        if path.is_dir()
        else (each for each in path.parent.iterdir() if model_of(each) == model_of(path))
    )
    return sum(file.stat().st_size for file in files if file.is_file())
