"""Gives a loaded model its adapters and steering profiles."""

import asyncio
import copy
from collections.abc import Mapping
from pathlib import Path

from runtime_host.routing.resolve import resolve_adapter
from runtime_host.spec import LoadError

from .model import Model

RESERVED = ("inherit", "off")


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
    return models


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
