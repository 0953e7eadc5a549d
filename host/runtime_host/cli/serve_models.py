"""Which models `serve` offers, and how each is loaded."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from runtime_host.chat import Catalogue, Model

CATALOGUE_FLAGS: dict[str, dict[str, Any]] = {
    "--alias": {"metavar": "NAME[=MODEL]", "multiple": True, "help": "Also serve a model under this name."},
    "--lora": {"metavar": "[MODEL:]NAME=PATH", "multiple": True, "help": "Serve a PEFT adapter as the model NAME."},
    "--steering": {
        "metavar": "[MODEL:]NAME=FILE",
        "multiple": True,
        "help": "Let requests name a steering profile. The one named default applies to the rest.",
    },
    "--lock": {"type": click.Path(dir_okay=False, path_type=Path), "help": "Serve one MODEL under this lock."},
    "--node": {
        "metavar": "ID[:GENERATION]",
        "envvar": "RUNTIME_HOST_NODE",
        "help": "Which node this is, for a lock that is bound to one. By default, the host's name and generation 1.",
    },
}


def open_catalogue(stack: ExitStack, flags: SimpleNamespace) -> tuple["Catalogue", Callable[[], Awaitable[None]]]:
    """Also returns what to await on the event loop before any request. `stack` ends the workers."""
    from runtime_host.serving import Worker
    from runtime_host.spec import Options

    models, lock = list(dict.fromkeys(flags.models)), flags.lock
    if lock and models[1:]:
        raise click.UsageError("A lock is for one MODEL.")
    if lock and (flags.lora or flags.steering):
        raise click.UsageError("A lock is for the model as it is, without --lora or --steering.")
    names = _names(models, flags.alias)
    adapters, profiles = _named("--lora", flags.lora, models), _named("--steering", flags.steering, models)
    options = {name: value for name, value in vars(flags).items() if name in Options.__dataclass_fields__}
    how = flags.backend, flags.draft
    loaded: dict[str, Model] = {}
    if lock:
        from .locked import open_locked

        loaded[models[0]] = open_locked(stack, models[0], lock, flags.node, *how, flags.chat_template, options)
    workers = [stack.enter_context(closing(Worker(model, Options(**options), *how))) for model in models if not lock]

    from runtime_host import api, chat  # noqa: F401  (only now, so that the workers load meanwhile)

    loaded |= {worker.model: chat.Model(worker, flags.chat_template) for worker in workers}
    catalogue = chat.Catalogue({name: loaded[model] for name, model in names.items()})

    async def prepare() -> None:
        for name, model in loaded.items():
            await model.worker.connect()
            await catalogue.extend(model, adapters[name], {each: Path(file) for each, file in profiles[name].items()})
            click.echo(f"{name}: {_summary(model)}", err=True)

    return catalogue, prepare


def _names(models: Sequence[str], aliases: Sequence[str]) -> dict[str, str]:
    """The model that each name stands for."""
    names = {model: model for model in models}
    for alias in aliases:
        name, _, model = alias.partition("=")
        if not model and len(models) == 1:
            model = models[0]
        if not name or model not in models:
            raise click.UsageError(f"--alias {alias} should be NAME=MODEL, with MODEL one of: {', '.join(models)}.")
        if names.setdefault(name, model) != model:
            raise click.UsageError(f"--alias {alias}: that name is taken by {names[name]}.")
    return names


def _named(flag: str, values: Sequence[str], models: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each model, the paths by name."""
    paths: dict[str, dict[str, str]] = {model: {} for model in models}
    for value in values:
        owners = [model for model in models if value.startswith(f"{model}:")]
        model = max(owners, key=len, default=models[0])
        name, _, path = value.removeprefix(f"{model}:").partition("=")
        if not (name and path and (owners or len(models) == 1)):
            raise click.UsageError(f"{flag} {value} should be {'MODEL:' * (len(models) > 1)}NAME=PATH.")
        if paths[model].setdefault(name, path) != path:
            raise click.UsageError(f"{flag} names {name} twice.")
    return paths


def _summary(model: "Model") -> str:
    info = model.info
    pool = f"KV pool {info.pages * info.page_tokens:,} tokens ({info.pages * info.page_bytes / 2**20:,.0f} MiB)"
    return ", ".join(
        filter(
            None,
            [
                f"backend {model.backend}",
                info.precision,
                f"drafts {model.strategy or 'off'}",
                f"context {info.context:,}",
                pool,
            ],
        )
    )
