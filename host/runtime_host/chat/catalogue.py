"""The models that can be asked for by name, with their adapters and steering profiles."""

import asyncio
import copy
from collections.abc import Mapping
from pathlib import Path

from runtime_host.routing.resolve import resolve_adapter
from runtime_host.spec import LoadError

from .checked import RequestError
from .model import Model

RESERVED = ("inherit", "off")


class Catalogue(dict[str, Model]):
    """An adapter is served as a copy of its base Model, which shares the worker."""

    def loaded(self) -> dict[str, Model]:
        """The base models that are in memory now, each once. Do not keep them: they come and go."""
        return {model.worker.model: model for model in self.values() if not model.adapter}

    def served_name(self, name: object) -> str:
        """A name is only ever a key among the served models. It may be left out where there is one base model."""
        if name is None and len({model.worker for model in self.values()}) == 1:
            name = next(iter(self))
        served = f"This server has: {', '.join(self)}."
        if not isinstance(name, str):
            raise RequestError(f"Give the model's name as a string. {served}", "model")
        if name not in self:
            raise RequestError(f"The model {name[:200]!r} is not served. {served}", "model", "model_not_found", 404)
        return name

    async def extend(self, base: Model, adapters: Mapping[str, str], profiles: Mapping[str, Path]) -> None:
        if profiles:
            await self.load_profiles(base, profiles)
        if adapters:
            await self.load_adapters(base, adapters)

    async def load_adapters(self, base: Model, sources: Mapping[str, str]) -> None:
        """By name: a folder or a hub id. Raises LoadError, and then loads none."""
        if base.locked:
            raise LoadError("A model under a lock takes no adapters.")
        self._check_names(sources)
        folders = [await asyncio.to_thread(resolve_adapter, source) for source in sources.values()]
        adapters = await base.worker.call("lora_load", folders)
        try:
            self._check_names(sources)  # Another call may have taken one meanwhile.
        except LoadError:
            await asyncio.gather(*(base.worker.call("lora_unload", adapter.handle) for adapter in adapters))
            raise
        for name, adapter in zip(sources, adapters, strict=True):
            self[name] = copy.copy(base)
            self[name].adapter, self[name].adapter_source, self[name].starting = adapter, sources[name], 0

    async def unload_adapter(self, name: str) -> None:
        """New requests are refused at once. It returns when those that had begun have ended."""
        model = self.pop(name)
        assert model.adapter
        while model.starting or any(job.generation.adapter == model.adapter.handle for job in model.worker.jobs):
            await asyncio.sleep(0.02)
        await model.worker.call("lora_unload", model.adapter.handle)

    async def load_profiles(self, base: Model, files: Mapping[str, Path]) -> None:
        """The one named "default" applies to requests that name none."""
        from .steering import Steerable

        if reserved := files.keys() & RESERVED:
            raise LoadError(f"A steering profile cannot be named {min(reserved)}.")
        steerable = Steerable(base.worker.model, base.worker.artifact, base.info.precision)
        steerers = {name: steerable.steerer(file) for name, file in files.items()}
        await base.worker.call("steering_register", {neuron for each in steerers.values() for neuron in each.lengths})
        base.steerers.update(steerers)

    def _check_names(self, sources: Mapping[str, str]) -> None:
        if taken := sources.keys() & self.keys():
            raise LoadError(f"The name {min(taken)} is taken.")
