"""`runtime-host storage`."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from .checking import JSON_FLAG
from .options import examples
from .output import in_bytes, table

if TYPE_CHECKING:
    from .stores import Store


@click.group(invoke_without_command=True, epilog=examples("storage", "storage clear"))
@JSON_FLAG
@click.pass_context
def storage(context: click.Context, as_json: bool) -> None:
    """Show what is kept on disk, or clear it. Downloaded models are listed too."""
    if context.invoked_subcommand:
        if as_json:
            raise click.UsageError(f"--json belongs after `{context.invoked_subcommand}`.")
        return
    from huggingface_hub.constants import HF_HUB_CACHE

    from runtime_host.spec import cache_folder, data_folder

    from .stores import stores

    rows, models = [_row(store) for store in stores()], _models()
    if as_json:
        click.echo(json.dumps({"stores": rows, "hub_cache": HF_HUB_CACHE, "models": models}, indent=2))
        return
    for remade, title, folder, advice in (
        (True, "Cache", cache_folder(), "It is made again when needed. `runtime-host storage clear` removes it."),
        (False, "Data", data_folder(), "It cannot be made again. `runtime-host storage clear NAME` removes one."),
    ):
        held = [row for row in rows if row["remade"] == remade and row["files"]]
        if _heading(title, folder, held, advice):
            table(["name", ">size", "content"], ([row["name"], in_bytes(row["bytes"]), row["content"]] for row in held))
        click.echo()
    if _heading("Models", HF_HUB_CACHE, models, "Other programs share them. `hf cache rm model/NAME` removes one."):
        table(["name", ">size"], ([model["name"], in_bytes(model["bytes"])] for model in models))


@storage.command(epilog=examples("storage clear", "storage clear weights state --dry-run", "storage clear history"))
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@JSON_FLAG
def clear(names: Sequence[str], dry_run: bool, as_json: bool) -> None:
    """Remove the cache, or only what is named. Data goes only if it is named, and models never do."""
    from .stores import stores

    known = {store.name: store for store in stores()}
    for name in names:
        if name not in known:
            hint = f" To remove a model, run `hf cache rm model/{name.partition(':')[0]}`." * ("/" in name)
            raise click.ClickException(f"Nothing is stored as {name}. The names are: {', '.join(known)}.{hint}")
    rows = []
    for store in known.values():
        if store.entries and (store.name in names if names else store.remade):
            rows.append(row := _row(store))
            if not dry_run:
                _remove(store)
            if not as_json:
                click.echo(f"{'Would remove' if dry_run else 'Removed'} {store.name}: {in_bytes(row['bytes'])}")
    if as_json:
        click.echo(json.dumps({"dry_run": dry_run, "stores": rows}, indent=2))
    elif not rows:
        click.echo("There is nothing to remove.")


def _remove(store: "Store") -> None:
    for entry in store.entries:
        with suppress(FileNotFoundError):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def _row(store: "Store") -> dict[str, Any]:
    files, size = store.measure()
    facts = {"name": store.name, "content": store.content, "remade": store.remade, "folder": str(store.folder)}
    return facts | {"files": files, "bytes": size}


def _models() -> list[dict[str, Any]]:
    from huggingface_hub import errors, scan_cache_dir

    with suppress(errors.CacheNotFound):
        repositories = sorted(scan_cache_dir().repos, key=lambda each: each.repo_id.lower())
        return [
            {"name": each.repo_id, "bytes": each.size_on_disk} for each in repositories if each.repo_type == "model"
        ]
    return []


def _heading(title: str, folder: object, rows: Sequence[dict[str, Any]], advice: str) -> bool:
    """Whether there are rows to show."""
    total = in_bytes(sum(row["bytes"] for row in rows)) if rows else "nothing"
    click.echo(f"{click.style(title, bold=True)}: {total} in {folder}")
    if rows:
        click.secho(advice, dim=True)
    return bool(rows)
