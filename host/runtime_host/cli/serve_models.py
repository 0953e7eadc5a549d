"""Which models `serve` offers, and how each is loaded."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from .options import size
from .serve_cluster import CLUSTER_FLAGS, join_cluster
from .serve_limits import SECONDS, limits

if TYPE_CHECKING:
    from runtime_host.chat import Catalogue, Model
    from runtime_host.routing.budget import Allowance

CATALOGUE_FLAGS: dict[str, dict[str, Any]] = {
    "--memory": {
        "type": size,
        "show_default": "80% of the machine's",
        "help": "The most that the loaded models may take together, such as 12GiB.",
    },
    "--idle-timeout": {
        **SECONDS,
        "show_default": "never for a named model, else 300",
        "help": "Unload a model after this long with no request. 0 is never.",
    },
    "--named-only": {"is_flag": True, "help": "Do not also serve the models that have been pulled."},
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
    **CLUSTER_FLAGS,
}


def open_catalogue(stack: ExitStack, flags: SimpleNamespace) -> tuple["Catalogue", Callable[[], Awaitable[None]]]:
    """Also returns what to await on the event loop before any request. `stack` ends the first workers."""
    from runtime_host.routing import resolve
    from runtime_host.routing.budget import Allowance
    from runtime_host.routing.bundles import DRAFT_WORDS
    from runtime_host.routing.resolve import resolve_adapter
    from runtime_host.serving.memory import PROCESS_BYTES, Budget, estimate

    models, lock = list(dict.fromkeys(flags.models)), flags.lock
    if lock and len(models) != 1:
        raise click.UsageError("A lock is for one MODEL.")
    if lock and (flags.lora or flags.steering):
        raise click.UsageError("A lock is for the model as it is, without --lora or --steering.")
    if not models and (flags.named_only or flags.alias or flags.lora or flags.steering):
        raise click.UsageError("--named-only, --alias, --lora and --steering need a MODEL.")
    names = _names(models, flags.alias)
    adapters, profiles = _named("--lora", flags.lora, models), _named("--steering", flags.steering, models)
    every = Counter([*names, *(name for model in models for name in adapters[model])])
    for name in (name for name, count in every.items() if count > 1):
        raise click.UsageError(f"--lora {name}: that name is taken.")

    def weigh(model: str) -> int:
        return PROCESS_BYTES if flags.ray else estimate(model, flags.backend, flags.quantize)

    budget, begin = Budget(flags.memory), _beginner(flags, models)
    alone = len(models) == 1 and not flags.memory  # Its worker then starts before anything has been read.
    first = {models[0]: Allowance()} if alone else budget.share_out({model: weigh(model) for model in models})
    stacks = {model: stack.enter_context(ExitStack()) for model in first}
    begun = {model: begin(model, stacks[model], allowance) for model, allowance in first.items()}
    for source in (source for model in models for source in adapters[model].values()):
        resolve_adapter(source)  # Nothing is downloaded later.
    if not models and flags.draft not in DRAFT_WORDS:
        resolve(flags.draft)

    from runtime_host import api, chat  # noqa: F401  (only now, so that the workers load meanwhile)

    def recipe(model: str) -> chat.Recipe:
        return chat.Recipe(
            model,
            lambda stack, allowance: begin(model, stack, allowance)(),
            [name for name in names if names[name] == model] or [model],
            {name: chat.AdapterSource(source) for name, source in adapters.get(model, {}).items()},
            {name: Path(file) for name, file in profiles.get(model, {}).items()},
            partial(weigh, model),
            first.get(model),
            opened=(stacks[model], begun.pop(model)()) if model in begun else None,
        )

    particular = lock or flags.chat_template or flags.draft not in DRAFT_WORDS  # These suit no other model.
    pulled = None if flags.named_only or flags.ray or (models and particular) else recipe
    catalogue = chat.Catalogue([*map(recipe, models)], budget, limits(flags), flags.idle_timeout, pulled)

    async def prepare() -> None:
        await catalogue.start()
        for name in models:
            model = catalogue.residents[name].model
            click.echo(f"{name}: {_summary(model) if model else 'loads on demand, when there is room'}", err=True)
        if not models:
            await catalogue.refresh()
            count = sum(resident.offered for resident in catalogue.residents.values())
            click.echo(f"Pulled models, which load on demand: {count}. `runtime-host pull MODEL` adds one.", err=True)

    return catalogue, prepare


def _beginner(
    flags: SimpleNamespace, models: Sequence[str]
) -> Callable[[str, ExitStack, "Allowance"], Callable[[], "Model"]]:
    """A way to start a model's worker, which returns a way to wait for it. Every Worker of a server is made here."""
    from runtime_host.serving import Worker
    from runtime_host.spec import Options

    given = {name: value for name, value in vars(flags).items() if name in Options.__dataclass_fields__}
    if cluster := join_cluster(flags):
        from runtime_host.serving.cluster.replicas import Replicas
    if flags.lock:
        from runtime_host.documents import read_lock

        from .locked import open_locked

        lock = read_lock(flags.lock)  # Once, since the receipts name it.

    def begin(model: str, stack: ExitStack, allowance: "Allowance") -> Callable[[], "Model"]:
        def start(options: Options, backend: str | None, draft: str) -> Worker:
            how = model, options, backend, draft, limits(flags)
            worker = Replicas(cluster, *how) if cluster else Worker(*how, allowance=allowance)
            return stack.enter_context(closing(worker))

        if flags.lock:
            how = flags.node, flags.backend, flags.draft, flags.chat_template, given
            locked = open_locked(start, lock, flags.lock, *how)
            return lambda: locked
        sizes = {"context": None, "kv_tokens": None} if _sized_for_others(flags, models, model) else {}
        worker = start(Options(**given | sizes), flags.backend, flags.draft)

        def finish() -> "Model":
            from runtime_host.chat import Model

            return Model(worker, flags.chat_template)

        return finish

    return begin


def _sized_for_others(flags: SimpleNamespace, named: Sequence[str], model: str) -> bool:
    """--context and --kv-tokens are for the chat models, unless only other kinds are named."""
    if not (flags.context or flags.kv_tokens) or list(named) == [model]:
        return False
    from runtime_host.routing.pulled import kind_of

    return kind_of(model) != "chat" and (model not in named or "chat" in map(kind_of, named))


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
