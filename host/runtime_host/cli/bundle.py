"""`runtime-host bundle`."""

from pathlib import Path
from typing import Any

import click

from .checking import JSON_FLAG, reporting
from .options import examples, stay_light

INSIDE: dict[str, Any] = {"metavar": "PATH", "type": click.Path(path_type=Path)}


@click.group(epilog=examples("bundle create ./model", "bundle check ./model/runtime-host.manifest.json"))
def bundle() -> None:
    """Describe a model's files in a manifest, and check them against it."""


@bundle.command(
    epilog=examples("bundle create ./model", "bundle create ./models --text large.gguf --drafter small.gguf")
)
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--text", **INSIDE, help="The model's folder or file in DIR. By default DIR, or its one model file.")
@click.option("--drafter", **INSIDE, help="A smaller model in DIR with the same vocabulary, to draft with.")
@click.option("--id", "name", metavar="NAME", help="The bundle's name. By default, the folder's.")
def create(folder: Path, text: Path | None, drafter: Path | None, name: str | None) -> None:
    """Write DIR/runtime-host.manifest.json, which `serve` and `run` take as a MODEL."""
    stay_light()

    from runtime_host.documents import create_bundle
    from runtime_host.routing import resolve

    paths = {"text": text or _text_model(folder), "drafter": drafter}
    models = {role: resolve(str(_inside(folder, path))) for role, path in paths.items() if path}
    click.echo(f"Wrote {create_bundle(folder, models, name)}")


@bundle.command(epilog=examples("bundle check ./model/runtime-host.manifest.json"))
@click.argument("manifest", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--no-files", is_flag=True, help="Check the manifest alone, and not the files that it lists.")
@JSON_FLAG
def check(manifest: Path, no_files: bool, as_json: bool) -> None:
    """Check MANIFEST, ours or Eliza-1's, and the hashes of its files. Every error is listed."""
    stay_light()

    from runtime_host.documents import check_bundle, read_bundle

    with reporting(manifest, as_json) as facts:
        found = read_bundle(manifest) if no_files else check_bundle(manifest)
        facts |= {
            "format": "runtime-host" if found.own else "eliza-1",
            "id": found.name,
            "files_checked": 0 if no_files else sum(len(part.files) for part in found.texts + found.others),
            "notices": list(found.notices),
        }


def _text_model(folder: Path) -> Path:
    from runtime_host.documents import is_later_shard
    from runtime_host.routing.resolve import SINGLE_FILES

    files = sorted(file for suffix in SINGLE_FILES for file in folder.glob(f"*{suffix}") if not is_later_shard(file))
    if not files or any(folder.glob("*.safetensors")):
        return Path()
    if files[1:]:
        raise click.UsageError(f"{folder} holds {', '.join(file.name for file in files)}. Choose one with --text.")
    return Path(files[0].name)


def _inside(folder: Path, path: Path) -> Path:
    """A path may be given from DIR, or from the current folder as a shell completes it."""
    for candidate in (folder / path, path):
        if candidate.exists():
            return candidate.absolute()
    raise click.UsageError(f"There is no {path} in {folder}.")
