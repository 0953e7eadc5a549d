"""One stay of a model in memory: making room for it, loading it with all that it had, and ending it."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from runtime_host.routing import explain
from runtime_host.routing.budget import Allowance
from runtime_host.routing.resolve import offline
from runtime_host.serving.memory import PROCESS_BYTES, Budget, Tenant, TooLarge
from runtime_host.spec import HostError, LoadError

from .model import Model
from .variants import load_adapters, load_profiles

_openers = ThreadPoolExecutor(256, "loading")
"""Apart from the threads that requests need, since a load may take minutes."""


class Unqualified(LoadError):
    """Why a model cannot be had. `reason` is one of those that /admin/models gives."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class AdapterSource(NamedTuple):
    source: str
    digest: str | None = None
    """What it held when it first loaded, and must hold from then on."""


@dataclass
class Recipe:
    """All that it takes to load a model, any number of times."""

    name: str
    open: Callable[[ExitStack, Allowance], Model]
    """It blocks, and the stack ends the worker."""
    names: Sequence[str]
    """What the base model is served as."""
    adapters: dict[str, AdapterSource] = field(default_factory=dict)
    profiles: dict[str, Path] = field(default_factory=dict)
    estimate: Callable[[], int] = lambda: PROCESS_BYTES
    allowance: Allowance | None = None
    """It is set once, so that the model gets the same pool every time."""
    size: int | None = None
    """What it took the last time."""
    opened: tuple[ExitStack, Model] | None = None
    """A load that was done before there was an event loop."""


class Stay:
    def __init__(self, recipe: Recipe, budget: Budget, tenant: Tenant) -> None:
        self._recipe, self._budget, self._tenant = recipe, budget, tenant
        self._stack = ExitStack()
        self._opening: asyncio.Future[Model] | None = None
        self.base: Model | None = None
        self.adapters: dict[str, Model | Unqualified] = {}
        """Each adapter, or why it did not load."""

    async def load(self, on_room: Callable[[], None]) -> bool:
        """Nothing is downloaded. Raises Unqualified. Whatever happens, `end` it.

        A model's size is known only once it has loaded. False means that it found too little room, and may try again.
        """
        recipe = self._recipe
        try:
            with offline():
                await self._budget.take(self._tenant, PROCESS_BYTES if recipe.opened else await self._weigh())
                on_room()
                self.base = base = await self._open()
                if not await self._settle(base):
                    return False
                await base.worker.connect()
                await load_profiles(base, recipe.profiles)
                for name, adapter in [*recipe.adapters.items()]:
                    self.adapters[name] = await self._adapt(base, name, adapter)
                return True
        except Unqualified:
            raise
        except TooLarge as error:
            raise Unqualified("insufficient_memory", str(error)) from error
        except Exception as error:
            from runtime_host.documents import DocumentError

            reason = "model_mismatch" if isinstance(error, DocumentError) else "runtime_unavailable"
            raise Unqualified(reason, str(error) if isinstance(error, HostError) else explain(error)) from error

    async def end(self) -> None:
        """Returns once the process has gone."""
        if self.base:
            self.base.worker.disconnect()
        self.base, self.adapters = None, {}
        while self._opening and not self._opening.done():  # Ending the worker is what ends the thread's wait.
            await asyncio.to_thread(self._stack.close)
            await asyncio.wait([self._opening], timeout=0.05)
        if self._opening:
            self._opening.exception()
        self._opening = None
        await asyncio.to_thread(self._stack.close)
        self._budget.release(self._tenant)

    async def _weigh(self) -> int:
        recipe, budget = self._recipe, self._budget
        try:
            estimate = await asyncio.to_thread(recipe.estimate)
        except (LoadError, OSError) as error:
            raise Unqualified("artifact_unavailable", str(error)) from error
        budget.check(recipe.name, estimate)
        recipe.allowance = recipe.allowance or budget.allowance(estimate)
        return recipe.size or estimate

    async def _open(self) -> Model:
        recipe = self._recipe
        if recipe.opened:
            (self._stack, model), recipe.opened = recipe.opened, None
            return model
        opening = _openers.submit(copy_context().run, recipe.open, self._stack, recipe.allowance or Allowance())
        self._opening = asyncio.wrap_future(opening)
        await asyncio.wait([self._opening])
        return self._opening.result()

    async def _settle(self, base: Model) -> bool:
        footprint = base.worker.wait().footprint
        if footprint.accelerator_free is not None:
            self._budget.follow_accelerator(self._tenant, footprint.accelerator_free)
        self._budget.check(self._recipe.name, size := PROCESS_BYTES + footprint.weights + footprint.pools)
        self._recipe.size = size
        return await self._budget.grow(self._tenant, size)

    async def _adapt(self, base: Model, name: str, known: AdapterSource) -> Model | Unqualified:
        """An adapter that has gone bad since it was named fails alone."""
        try:
            model = (await load_adapters(base, {name: known.source}))[name]
        except HostError as error:
            return Unqualified("artifact_unavailable", str(error))
        assert model.adapter
        if known.digest not in (None, model.adapter.digest):
            await base.worker.call("lora_unload", model.adapter.handle)
            return Unqualified("model_mismatch", f"The adapter {name} has changed on disk. Unload and load it.")
        if self._recipe.adapters.get(name) == known:
            self._recipe.adapters[name] = known._replace(digest=model.adapter.digest)
        return model
