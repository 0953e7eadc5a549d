"""`runtime-host lock`."""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from .checking import JSON_FLAG, reporting
from .options import COUNT, examples, model_flags, stay_light

FILE = click.Path(dir_okay=False, path_type=Path)
MILLISECONDS: dict[str, Any] = {"type": int, "metavar": "N"}
SETTINGS: dict[str, dict[str, Any]] = {
    "temperature": {"type": float, "help": "By default 0, which takes the likeliest token."},
    "top_p": {"type": float, "help": "Keep the likeliest tokens, up to this share of the probability."},
    "top_k": {"type": int, "help": "Keep this many of the likeliest tokens."},
    "min_p": {"type": float, "help": "Drop tokens below this share of the likeliest one's probability."},
    "repetition_penalty": {"type": float, "help": "Above 1, discourage the tokens of the prompt and the reply."},
    "frequency_penalty": {"type": float, "help": "Discourage a token by how often the reply has it."},
    "presence_penalty": {"type": float, "help": "Discourage a token that the reply has."},
    "seed": {"type": int, "help": "By default 0."},
    "stop": {"multiple": True, "help": "A string that ends a reply. It may be repeated."},
    "reasoning_effort": {"metavar": "LEVEL", "help": "By default, the template's own."},
    "max_output_tokens": {**COUNT, "help": "By default a quarter of the context, up to 2048."},
    "parallel_tool_calls": {"is_flag": True, "default": None, "help": "Allow several tool calls in a reply."},
    "max_queued_requests": {"type": int, "metavar": "N", "help": "By default, as many as may run."},
    "startup_timeout_ms": {**MILLISECONDS, "help": "How long the model may take to load."},
    "queue_timeout_ms": {**MILLISECONDS, "help": "How long a request may wait for its turn."},
    "request_timeout_ms": {**MILLISECONDS, "help": "How long a request may take."},
    "idle_ttl_ms": {**MILLISECONDS, "help": "The prefix cache starts empty after this long without a request."},
}
"""Each is a flag, named for its field in the lock."""


@click.group(epilog=examples("lock create ./model -o model.lock.json", "serve ./model --lock model.lock.json"))
def lock() -> None:
    """Pin a model, its runtime and its settings, so that a run can be repeated."""


@lock.command(
    params=[click.Option([f"--{name.replace('_', '-')}"], **each) for name, each in SETTINGS.items()],
    epilog=examples(
        "lock create ./model -o model.lock.json",
        "lock create ./model -o model.lock.json --profile throughput --temperature 0.7 --seed 1",
    ),
)
@click.argument("model")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    required=True,
    help="Where to write the lock; - is standard output.",
)
@click.option(
    "--profile",
    type=click.Choice(["baseline", "throughput"]),
    default="baseline",
    show_default=True,
    help="One request at a time and no cache; or several, with the prefix cache and drafts.",
)
@click.option("--date", type=click.DateTime(["%Y-%m-%d"]), help="For a template that prints it. By default, today.")
@click.option("--node", metavar="ID[:GENERATION]", help="Let only this node serve the lock.")
@model_flags
def create(
    model: str,
    output: Path,
    profile: Any,
    date: datetime | None,
    node: str | None,
    backend: str | None,
    draft: str,
    chat_template: Path | None,
    **flags: Any,
) -> None:
    """Load MODEL, and write a lock for it as it runs here."""
    if draft not in ("auto", "off"):
        raise click.UsageError("A lock records only whether drafts are allowed. Give this --draft to `serve` instead.")
    chosen = {name: value for name in SETTINGS if (value := flags.pop(name)) not in (None, ())}
    chosen["stop"] = list(chosen.get("stop", ()))
    if draft == "off":
        chosen["speculative_decoding"] = False
    stay_light()

    from runtime_host.serving import Worker
    from runtime_host.spec import Options

    with closing(Worker(model, options := Options(**flags), backend, "off")) as worker:
        from runtime_host import chat, documents
        from runtime_host.chat.locked import locked_request
        from runtime_host.chat.template import read_template

        loaded = chat.Model(worker, chat_template)
        files = documents.model_manifest(worker.artifact, read_template(chat_template) if chat_template else None)
    if date or loaded.prints_date:
        chosen["template_date"] = f"{(date or datetime.now(UTC)).date()}T00:00:00Z"
    made = documents.create_lock(output, files, loaded.backend, loaded.info, options, profile, chosen, node)
    locked_request(loaded, made.terms())
    with click.open_file(output, "wb", lazy=True) as stream:
        stream.write(documents.json_bytes(made.as_json()))
    if (reason := loaded.info.capability("exact")) is not True:
        click.echo(f"Replies may differ even under this lock. {reason}", err=True)
    click.echo(f"Wrote {output}: {profile}, {made.runtime.arithmetic_id}, {made.inference_id}", err=True)


@lock.command(epilog=examples("lock check model.lock.json --model ./model"))
@click.argument("file", type=FILE)
@click.option("--model", metavar="MODEL", help="Also check that this is the lock's model.")
@click.option("--chat-template", type=FILE, help="With --model: the template that the lock was made with.")
@click.option("--runtime", type=FILE, help="Also check that this is the runtime manifest of an agent-hitch lock.")
@JSON_FLAG
def check(file: Path, model: str | None, chat_template: Path | None, runtime: Path | None, as_json: bool) -> None:
    """Validate FILE and recompute its ids. It is a lock of ours or agent-hitch's, or one of agent-hitch's manifests."""
    if chat_template and not model:
        raise click.UsageError("--chat-template needs --model.")
    stay_light()

    from runtime_host import documents

    with reporting(file, as_json) as facts:
        document = documents.read_lock(file) if model or runtime else documents.read_lock_document(file)
        problems: list[documents.Problem] = []
        if isinstance(document, documents.AnyLock) and runtime:
            problems += documents.runtime_mismatch(document, runtime)
        if isinstance(document, documents.AnyLock) and model:
            from runtime_host.chat.template import read_template
            from runtime_host.routing.bundles import select

            template = read_template(chat_template) if chat_template else None
            problems += documents.model_drift(document, file, select(model).artifact, template)
        documents.refuse(file, problems)
        shown = ("engine", "schema_version", "profile", "inference_id", "model_id", "runtime_id", "node_id")
        facts |= {name: getattr(document, name) for name in shown if hasattr(document, name)}
