"""Gives a loaded model its adapters and steering profiles."""

import asyncio
import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runtime_host.routing.resolve import resolve_adapter
from runtime_host.spec import LoadError

from .model import Model
from .template import read_template
from .tokenizer_files import read_config

RESERVED = ("inherit", "off")

log = logging.getLogger(__name__)


async def load_adapters(base: Model, sources: Mapping[str, str]) -> dict[str, Model]:
    """From folders or hub ids, copies of `base` that share its worker. Raises LoadError, and then loads none."""
    if not sources:
        return {}
    if base.locked:
        raise LoadError("A model under a lock takes no adapters.")
    folders = [await asyncio.to_thread(resolve_adapter, source) for source in sources.values()]
    models = {name: copy.copy(base) for name in sources}
    for name, adapter in zip(sources, await base.worker.call("lora_load", folders), strict=True):
        models[name].adapter, models[name].adapter_source = adapter, sources[name]
    for folder in folders:
        if (template := await asyncio.to_thread(_saved_template, folder)) and template != (
            base.template_source or ""
        ).strip():
            log.warning(
                "The adapter in %s was saved with another chat template than the one in use. "
                "If it was trained with that one, give it with --chat-template.",
                folder,
            )
    return models


def _saved_template(folder: Path) -> str | None:
    """Trainers save the tokenizer beside an adapter. Nothing depends on these files, so damage to them is no error."""
    with suppress(LoadError):
        file = folder / "chat_template.jinja"
        template = (
            read_template(file) if file.exists() else read_config(folder / "tokenizer_config.json").get("chat_template")
        )
        return template.strip() if isinstance(template, str) else None
    return None


async def load_profiles(base: Model, files: Mapping[str, Path]) -> None:
    """The one named "default" applies to requests that name none."""
    if not files:
        return
    from .steering import Steerable

    if reserved := files.keys() & RESERVED:
        raise LoadError(f"A steering profile cannot be named {min(reserved)}.")
    steerable = await asyncio.to_thread(Steerable, base.worker.model, base.worker.artifact, base.info.precision)
    steerers = {name: await asyncio.to_thread(steerable.steerer, file) for name, file in files.items()}
    await base.worker.call("steering_register", {neuron for each in steerers.values() for neuron in each.lengths})
    base.steerers.update(steerers)
