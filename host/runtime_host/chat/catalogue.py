"""The models that can be asked for by name, whether or not they are in memory."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import islice

from runtime_host.routing.pulled import pulled_models
from runtime_host.routing.resolve import offline
from runtime_host.serving import Limits, Unavailable
from runtime_host.serving.memory import Budget, TooLarge
from runtime_host.spec import LoadError

from .checked import RequestError
from .loading import AdapterSource, Recipe, Unqualified
from .model import Model
from .resident import Resident
from .variants import load_adapters

PULLED_IDLE_SECONDS = 300
MOST_LISTED = 20


class Catalogue:
    """Those that are named, and with `pulled`, which gives their recipes, those in the Hugging Face cache too."""

    def __init__(
        self,
        named: Sequence[Recipe] = (),
        budget: Budget | None = None,
        limits: Limits = Limits(),  # noqa: B008
        idle_seconds: float | None = None,
        pulled: Callable[[str], Recipe] | None = None,
    ) -> None:
        self.budget, self._limits, self._pulled = budget or Budget(), limits, pulled
        self._pulled_idle = PULLED_IDLE_SECONDS if idle_seconds is None else idle_seconds
        self.named = [Resident(recipe, self.budget, limits, idle_seconds) for recipe in named]
        self.residents = {each.recipe.name: each for each in self.named}
        self.names = {name: each for each in self.named for name in (*each.recipe.names, *each.recipe.adapters)}
        """Every name that a request may give: of base models, aliases and adapters."""
        self._scanned, self._scanning = -math.inf, asyncio.Lock()

    async def start(self) -> None:
        """Take over the models that are already open. Raises LoadError if one, or an adapter of one, fails."""
        for resident in [each for each in self.named if each.recipe.opened]:
            try:
                await resident.wait(patient=True)
            except Unavailable as error:
                raise LoadError(str(error)) from error
            with ExitStack() as stack:
                stack.callback(resident.leave)
                for adapter in resident.stay.adapters.values() if resident.stay else ():
                    if isinstance(adapter, Unqualified):
                        raise adapter

    async def close(self) -> None:
        """Open requests fail. It returns once every worker has gone."""
        self._pulled = None
        await asyncio.gather(*(resident.close() for resident in self.residents.values()))

    def loaded(self) -> dict[str, Model]:
        """The base models that are in memory now, each once. Do not keep them: they come and go."""
        models = {name: each.model or (each.recipe.opened or (None, None))[1] for name, each in self.residents.items()}
        return {name: model for name, model in models.items() if model}

    async def refresh(self, stale_seconds: float = 0) -> None:
        """Notice what has been pulled or deleted. Callers that come together share one look at the disk."""
        asked = time.monotonic()
        async with self._scanning:
            if self._pulled and self._scanned < asked - stale_seconds:
                began = time.monotonic()
                self._adopt(await asyncio.to_thread(self._survey, self._pulled))
                self._scanned = began

    async def find(self, name: object) -> tuple[str, Resident]:
        """A name is only ever a key, and loads nothing. It may be left out where one model is named."""
        if name is None and len(self.named) == 1:
            name = next(iter(self.names))
        if not isinstance(name, str) or name not in self.names or self.names[name].unfit:
            await self.refresh()
        if not isinstance(name, str):
            raise RequestError(f"Give the model's name as a string. {self._offer()}", "model")
        if name not in self.names:
            raise self._not_found(name)
        return name, self.names[name]

    def held(self, name: str, resident: Resident, stack: ExitStack) -> Model:
        """For a request that has just entered `resident`. The stack lets go."""
        stack.callback(resident.leave)
        if not (stay := resident.stay) or not stay.base:
            raise Unavailable(f"{resident.recipe.name} has been shut down.", "shutting_down")
        if name in resident.recipe.names:
            return stay.base
        if self.names.get(name) is not resident or name not in stay.adapters:
            raise self._not_found(name)
        if isinstance(model := stay.adapters[name], Unqualified):
            raise Unavailable(str(model), model.reason)
        resident.holders[model] += 1
        stack.callback(resident.let_go, model)
        return model

    async def load_adapter(self, base: Model, name: str, source: str) -> None:
        """For a caller that holds `base`. From now on it comes and goes with that. Raises LoadError."""
        resident, model = self.residents[base.worker.model], (await load_adapters(base, {name: source}))[name]
        assert model.adapter
        if name in self.names or not resident.stay:  # Another call may have taken it meanwhile.
            await base.worker.call("lora_unload", model.adapter.handle)
            raise LoadError(f"The name {name} is taken.")
        resident.recipe.adapters[name] = AdapterSource(source, model.adapter.digest)
        resident.stay.adapters[name], self.names[name] = model, resident

    async def unload_adapter(self, name: str) -> None:
        """New requests are refused at once. It returns when those that had begun have ended."""
        resident = self.names.pop(name)
        del resident.recipe.adapters[name]
        if isinstance(model := resident.stay and resident.stay.adapters.pop(name, None), Model) and model.adapter:
            while model in resident.holders:
                await asyncio.sleep(0.02)
            with suppress(Unavailable):  # The whole model has gone meanwhile.
                await model.worker.call("lora_unload", model.adapter.handle)

    def _survey(self, recipe: Callable[[str], Recipe]) -> dict[str, Unqualified | None]:
        """The pulled models, each with what is known against it."""
        found: dict[str, Unqualified | None] = {}
        for name, problem in pulled_models().items():
            found[name] = Unqualified("runtime_unavailable", problem) if problem else None
            if self.budget.strict and not problem:
                with offline(), suppress(LoadError, OSError):
                    try:
                        self.budget.check(name, recipe(name).estimate())
                    except TooLarge as error:
                        found[name] = Unqualified("insufficient_memory", str(error))
        return found

    def _adopt(self, found: dict[str, Unqualified | None]) -> None:
        if not self._pulled:
            return
        for name in found:
            if name not in self.names:
                resident = Resident(self._pulled(name), self.budget, self._limits, self._pulled_idle)
                self.names[name] = self.residents[name] = resident
        for name, resident in [*self.residents.items()]:
            if resident in self.named:
                continue
            if name in found:
                resident.unfit = found[name]
            elif resident.loads or resident.revision or resident.phase != "stopped":
                message = f"The files of {name} have gone. `runtime-host pull {name}` fetches them again."
                resident.unfit = Unqualified("artifact_unavailable", message)
            else:
                del self.residents[name], self.names[name]

    def _offer(self) -> str:
        names = [name for name, resident in self.names.items() if resident.offered]
        more = f", and {len(names) - MOST_LISTED} more" * (len(names) > MOST_LISTED)
        return f"This server has: {', '.join(islice(names, MOST_LISTED)) or 'none'}{more}."

    def _not_found(self, name: str) -> RequestError:
        advice = " `runtime-host pull MODEL` adds one." * bool(self._pulled)
        message = f"The model {name[:200]!r} is not served. {self._offer()}{advice}"
        return RequestError(message, "model", "model_not_found", 404)
