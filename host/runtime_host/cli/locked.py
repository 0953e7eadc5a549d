"""Starting a model under a lock."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runtime_host import documents
from runtime_host.documents.own_lock import Lock
from runtime_host.serving import Worker
from runtime_host.spec import EngineInfo, LoadError, Options, available_threads

from .options import MODEL_FLAGS

if TYPE_CHECKING:
    from runtime_host.chat import Model


def open_locked(
    start: Callable[[Options, str | None, str], Worker],
    lock: Lock | documents.HitchLock,
    file: Path,
    node: str | None,
    backend: str | None,
    draft: str,
    chat_template: Path | None,
    flags: Mapping[str, Any],
) -> "Model":
    """Raises LoadError if the node, the model or the runtime has drifted."""
    began = time.monotonic()
    terms, foreign = lock.terms(), isinstance(lock, documents.HitchLock)
    if backend not in (None, terms.backend) and not foreign:
        raise _conflict("backend", backend, terms.backend)
    if draft not in ("auto", "off") and not terms.drafts:
        raise _conflict("draft", draft, "off")
    options = _options({**terms.options, "cache_disk": None}, flags)  # The cache starts empty.
    documents.refuse(file, documents.node_drift(lock, node))
    worker = start(options, backend or terms.backend, draft if terms.drafts else "off")

    from runtime_host.chat.locked import LockedModel, seconds  # Only now, so that the worker loads meanwhile.
    from runtime_host.chat.template import read_template

    template = read_template(chat_template) if chat_template else None
    documents.refuse(file, documents.model_drift(lock, file, worker.artifact, template))
    limit = terms.limits.startup_timeout_ms
    try:
        if (left := began + seconds(limit) - time.monotonic()) <= 0:
            raise TimeoutError
        loaded = worker.wait(left)
    except TimeoutError:
        raise LoadError(f"{worker.model} did not load within the lock's startup timeout of {limit} ms.") from None
    except LoadError as error:
        raise LoadError(f"Cannot start under {file}. {error}") from error
    documents.refuse(file, documents.runtime_drift(lock, loaded.backend, loaded.info))
    locked = LockedModel(worker, chat_template, terms)
    click.echo(f"Locked by {file}: {lock.profile}, {lock.inference_id}", err=True)
    if isinstance(lock, documents.HitchLock):
        click.echo(_notice(lock, loaded.info), err=True)
    return locked


def _options(locked: Mapping[str, Any], flags: Mapping[str, Any]) -> Options:
    """A flag may repeat the lock, or set what the lock does not record. Threads change no reply, so fewer will do."""
    given = {name: value for name, value in flags.items() if value is not None}
    options = given | dict(locked)
    most = locked.get("threads")
    options["threads"] = given.get("threads") or (most and min(most, available_threads()))
    for name, value in given.items():
        if value != options[name] or (name == "threads" and most and value > most):
            raise _conflict(name, value, locked[name])
    for flag in ("--quantize", "--kv-cache"):
        if (value := options[flag[2:].replace("-", "_")]) not in (None, *(known := MODEL_FLAGS[flag]["type"].choices)):
            raise LoadError(f"The lock asks for {flag} {value}, and this host has {', '.join(known)}.")
    if most and options["threads"] < most:
        click.echo(f"Using {options['threads']} of the lock's {most} threads. That changes no reply.", err=True)
    return Options(**options)


def _conflict(name: str, given: object, locked: object) -> click.UsageError:
    held = "leaves it unset" if locked is None else f"has {locked}"
    return click.UsageError(f"--{name.replace('_', '-')} {given} conflicts with the lock, which {held}.")


def _notice(lock: documents.HitchLock, info: EngineInfo) -> str:
    differences = ["the engine is runtime-host", f"the runtime is {info.arithmetic_id} and not {lock.runtime_id}"]
    if lock.execution.platform.backend == "cpu":
        differences.append("the CPU feature is the one named there, whether or not it is amx")
    return (
        f"This lock was made for SGLang, whose replies may differ: {'; '.join(differences)}. Its limits and settings "
        "apply. Its kernel backends, prefill sizes, parsers and resources do not, and every API is served."
    )
