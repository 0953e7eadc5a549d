"""`runtime-host serve`."""

import ipaddress
import os
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import model_flags, stay_light

if TYPE_CHECKING:
    from runtime_host.chat import Model


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs --api-key.")
@click.option("--api-key", metavar="KEY", envvar="RUNTIME_HOST_API_KEY", show_envvar=True, help="Require this key.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="Also answer requests for this host name.")
@click.option("--allow-origin", metavar="URL", multiple=True, help="Let web pages from this origin call the server.")
@click.option("--alias", metavar="NAME[=MODEL]", multiple=True, help="Also serve a model under this name.")
@click.option("--lora", metavar="[MODEL:]NAME=PATH", multiple=True, help="Serve a PEFT adapter as the model NAME.")
@click.option(
    "--steering",
    metavar="[MODEL:]NAME=FILE",
    multiple=True,
    help="Let requests name a steering profile. The one named default applies to the rest.",
)
@click.option("--lock", type=click.Path(dir_okay=False, path_type=Path), help="Serve one MODEL under this lock.")
@click.option(
    "--node",
    metavar="ID[:GENERATION]",
    envvar="RUNTIME_HOST_NODE",
    show_envvar=True,
    help="Which node this is, for a lock that is bound to one. By default, the host's name and generation 1.",
)
@click.option(
    "--receipts",
    type=click.IntRange(0, 10**12),
    metavar="N",
    default=100_000,
    show_default=True,
    help="Keep the receipts of this many replies. 0 makes none.",
)
@click.option(
    "--receipt-days",
    type=click.IntRange(1, 36_500),
    metavar="N",
    default=30,
    show_default=True,
    help="Keep each receipt for this long.",
)
@model_flags
def serve(
    models: Sequence[str],
    port: int,
    host: str,
    api_key: str | None,
    allow_host: Sequence[str],
    allow_origin: Sequence[str],
    alias: Sequence[str],
    lora: Sequence[str],
    steering: Sequence[str],
    lock: Path | None,
    node: str | None,
    receipts: int,
    receipt_days: int,
    backend: str | None,
    draft: str,
    chat_template: Path | None,
    **options: Any,
) -> None:
    """Serve models over OpenAI's API. MODEL is a Hugging Face id, a folder, a file or a bundle's manifest."""
    if api_key is not None and not api_key.strip():
        raise click.UsageError("--api-key is empty.")
    models = list(dict.fromkeys(models))
    if lock and models[1:]:
        raise click.UsageError("A lock is for one MODEL.")
    if lock and (lora or steering):
        raise click.UsageError("A lock is for the model as it is, without --lora or --steering.")
    names, adapters, profiles = (
        _names(models, alias),
        _named("--lora", lora, models),
        _named("--steering", steering, models),
    )
    stay_light()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port, guarded=api_key is not None))
        if lock:
            from .locked import open_locked

            loaded = {models[0]: open_locked(stack, models[0], lock, node, backend, draft, chat_template, options)}
        else:
            loaded = _open(stack, models, backend, draft, chat_template, options)

        from runtime_host import api, chat

        catalogue = chat.Catalogue({name: loaded[model] for name, model in names.items()})

        async def extend() -> None:
            for name, model in loaded.items():
                await catalogue.extend(
                    model, adapters[name], {each: Path(file) for each, file in profiles[name].items()}
                )

        for name, model in loaded.items():
            click.echo(f"{name}: {_summary(model)}", err=True)
        click.echo(f"Admin key: {api.make_admin_key()}", err=True)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        clerk = api.Clerk()
        if receipts:
            archivist = api.Archivist(loaded.values(), receipts, receipt_days, chat_template, lock)
            clerk = stack.enter_context(closing(archivist))
        api.serve(
            catalogue,
            api.Access(api_key, (host, *allow_host), [origin.rstrip("/").lower() for origin in allow_origin]),
            clerk,
            listener,
            extend,
            on_ready=lambda: click.echo(f"Serving on {address}", err=True),
        )


def _open(
    stack: ExitStack,
    models: Sequence[str],
    backend: str | None,
    draft: str,
    chat_template: Path | None,
    options: dict[str, Any],
) -> dict[str, "Model"]:
    from runtime_host.serving import Worker
    from runtime_host.spec import Options

    workers = [stack.enter_context(closing(Worker(model, Options(**options), backend, draft))) for model in models]

    from runtime_host import api, chat  # noqa: F401  (only now, so that the workers load meanwhile)

    return {worker.model: chat.Model(worker, chat_template) for worker in workers}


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


def _listen(host: str, port: int, guarded: bool) -> socket.socket:
    """Connections made while the models load wait in the socket's queue."""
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
        raise click.ClickException(f"Cannot listen on {host}:{port}: {reason}. Change --port or --host.") from error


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
