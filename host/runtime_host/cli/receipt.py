"""`runtime-host receipt`."""

import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .checking import JSON_FLAG
from .options import examples, model_flags, stay_light

if TYPE_CHECKING:
    from runtime_host.chat import Model
    from runtime_host.documents.receipts import Receipt

FILE = click.Path(dir_okay=False, path_type=Path)


@click.group(epilog=examples("receipt replay receipt.json --request request.json"))
def receipt() -> None:
    """Check what a reply's receipt says."""


@receipt.command(epilog=examples("receipt replay receipt.json --request request.json"))
@click.argument("file", type=FILE)
@click.option("--request", type=FILE, required=True, help="The request's body, as the client sent it.")
@click.option("--model", metavar="MODEL", help="The model, if it has moved.")
@click.option("--lock", type=FILE, help="The lock, if it has moved.")
@click.option("--lora", metavar="PATH", help="The adapter, if it has moved.")
@click.option("--steering", type=FILE, help="The steering profile, if it has moved.")
@model_flags
@JSON_FLAG
def replay(
    file: Path,
    request: Path,
    model: str | None,
    lock: Path | None,
    lora: str | None,
    steering: Path | None,
    backend: str | None,
    draft: str,
    chat_template: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run the request of the receipt in FILE again. Say whether the output is the same, and which ingredients differ.

    The model is loaded as the receipt says, except for the flags that are given.
    """
    stay_light()

    from runtime_host.documents.receipts import read_receipt
    from runtime_host.serving import Worker
    from runtime_host.spec import LoadError, Options

    then, body = read_receipt(file), _read_request(request)
    chat_template = chat_template or _located(then.sources.chatTemplate, "--chat-template")
    lock = lock or _located(then.sources.lock, "--lock")
    steering = steering or _located(then.sources.profile, "--steering")
    had = then.options
    options: dict[str, Any] = {
        "quantize": had.quantize,
        "kv_cache": had.kvCache,
        "context": had.context,
        "delegate": had.delegate,
    }
    options |= {name: value for name, value in flags.items() if value is not None}
    draft = "off" if draft == "auto" else draft  # It changes no reply, and one reply does not repay its loading.
    try:
        worker = Worker(model or then.sources.model, Options(**options), backend or then.runtime.backend, draft)
    except LoadError as error:
        raise LoadError(f"{error} Say where the model is with --model.") from error
    with closing(worker):
        import asyncio

        from runtime_host.chat import Model
        from runtime_host.chat.locked import LockedModel
        from runtime_host.documents import read_lock

        loaded = LockedModel(worker, chat_template, read_lock(lock).terms()) if lock else Model(worker, chat_template)
        now = asyncio.run(_run(then, body, loaded, lora or then.sources.adapter, steering, chat_template, lock))
    _report(then, now, as_json)


async def _run(
    then: "Receipt", body: dict[str, Any], base: "Model", adapter: str | None, profile: Path | None, *files: Path | None
) -> "Receipt":
    """The adapter and the profile are served under whatever names the body uses."""
    from runtime_host.api.replay import replay
    from runtime_host.chat import AdapterSource, Catalogue, Recipe

    name, steering = str(body.get("model")), body.get("steering")
    steering = steering.get("id") if isinstance(steering, dict) else steering
    steering = "default" if steering in (None, "inherit", "off") else str(steering)
    adapters, profiles = {name: AdapterSource(adapter)} if adapter else {}, {steering: profile} if profile else {}
    names, opened = [] if adapter else [name], (ExitStack(), base)
    models = Catalogue([Recipe(base.worker.model, lambda *_: base, names, adapters, profiles, opened=opened)])
    try:
        await models.start()
        return await replay(then, body, models, *files)
    finally:
        await models.close()


def _read_request(file: Path) -> dict[str, Any]:
    """Not as a document is read: 1.0 stays 1.0, which a template prints as such, and a key may come twice."""
    try:
        body = json.loads(file.read_bytes())
    except OSError as error:
        raise click.ClickException(f"{file} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(body, dict):
        raise click.ClickException(f"{file} should hold a request's body, which is a JSON object.")
    return body


def _located(source: str | None, flag: str) -> Path | None:
    if source and not Path(source).exists():
        raise click.ClickException(f"The receipt names {source}, which is not here. Say where it is with {flag}.")
    return Path(source) if source else None


def _report(then: "Receipt", now: "Receipt", as_json: bool) -> None:
    """It fails unless this request gives this output."""
    same, differences = then.same_output(now), then.differences(now)
    ok = same and then.requestHash == now.requestHash
    tokens = sum(choice.tokens for choice in then.choices)
    if as_json:
        facts = {"id": then.id, "ok": ok, "same_output": same, "status": then.status, "tokens": tokens}
        click.echo(json.dumps(facts | {"differences": differences}, indent=2))
    else:
        ending = {"completed": "", "cancelled": ", up to its cancellation", "failed": ", up to its failure"}
        verdict = f"is the same ({tokens:,} tokens{ending[then.status]})" if same else "differs"
        click.echo(f"{then.id}: the output {verdict}.")
        for each in differences:
            click.echo(f"  {each['field']}: {json.dumps(each['receipt'])} then, {json.dumps(each['replay'])} now")
    if ok:
        return
    if same:
        raise click.ClickException("The output is the same, but this is not the request that the receipt is for.")
    texts = [choice.tokensHash for choice in then.choices], [choice.tokensHash for choice in now.choices]
    what = (
        "Only the logprobs differ"
        if then.outputHash == now.outputHash and texts[0] == texts[1]
        else "The output differs"
    )
    if differences:
        raise click.ClickException(f"{what}. What changed: {'; '.join(each['ingredient'] for each in differences)}.")
    cause = "" if then.exact and now.exact else " The backend is not exact, or the request accepted a lossy cache."
    raise click.ClickException(f"{what}, though no ingredient does.{cause}")
