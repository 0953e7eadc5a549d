"""Find the installed backends. A broken plugin is listed with its error, and stops nothing else."""

from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from runtime_host.spec import (
    GRAPH_CLASSES,
    PROJECT,
    SPEC_VERSION,
    Backend,
    Capability,
    DeviceBackend,
    HostError,
    LoadError,
    Plugin,
)

DISTRIBUTION = "runtime-host"


@dataclass(frozen=True)
class Listing:
    """A backend, or the error that stands in its place. A plugin that gave no backend is listed by its own name."""

    name: str
    plugin: str
    backend: Backend | None = None
    priority: int = 0
    runtime_classes: frozenset[str] = frozenset()
    error: str = ""
    distribution: str = ""

    def probe(self) -> Capability:
        if self.backend is None:
            return self.error
        try:
            return self.backend.probe()
        except Exception as error:
            return f"Its probe failed: {explain(error)}"

    def summary(self) -> dict[str, Any]:
        """As JSON, with the result of a probe."""
        return {
            "name": self.name,
            "plugin": self.plugin,
            "priority": self.priority,
            "runtime_classes": sorted(self.runtime_classes),
            "usable": (verdict := self.probe()) is True,
            "reason": None if verdict is True else verdict,
        }


def discover() -> list[Listing]:
    """Every backend, by falling priority. Of two with one name, the built-in or else the first plugin's is kept."""
    listings: list[Listing] = []
    for entry in sorted(entry_points(group=PROJECT), key=_precedence):
        distribution = entry.dist.name if entry.dist else entry.module
        try:
            for backend in _backends(entry):
                listings.append(replace(_listing(backend, entry.value, listings), distribution=distribution))
        except (Exception, SystemExit) as error:
            listings.append(Listing(entry.name, entry.value, error=explain(error), distribution=distribution))
    return sorted(listings, key=lambda listing: (listing.backend is None, -listing.priority))


def explain(error: BaseException) -> str:
    """Any exception as one line."""
    return " ".join((str(error) if isinstance(error, HostError) else f"{type(error).__name__}: {error}").split())


def register(implementation: object, specs: type, name: str) -> pluggy.PluginManager:
    """A manager that holds only `implementation`, whose hooks have been checked against `specs`."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(specs)
    try:
        manager.register(implementation, name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise LoadError(f"{name} breaks the contract: {' '.join(str(error).split())}") from error
    return manager


def _precedence(entry: EntryPoint) -> tuple[bool, str]:
    return entry.dist is None or entry.dist.name != DISTRIBUTION, entry.name


def _backends(entry: EntryPoint) -> list[Backend]:
    results = register(entry.load(), Plugin, entry.name).hook.runtime_host_backends()
    if not results:
        raise LoadError("It has no runtime_host_backends hook, marked with @hookimpl, that returns backends.")
    return list(results[0])


def _listing(backend: Backend, plugin: str, earlier: list[Listing]) -> Listing:
    name = backend.name
    if backend.spec_version != SPEC_VERSION:
        error = f"It was written for spec version {backend.spec_version}, and this host has version {SPEC_VERSION}."
        return Listing(name, plugin, error=error)
    if owner := next((other.plugin for other in earlier if other.backend and other.name == name), None):
        return Listing(name, plugin, error=f"The name {name} is taken by {owner}.")
    if isinstance(backend, DeviceBackend):
        classes = GRAPH_CLASSES.union(getattr(backend, "runtime_classes", ()))
    elif hasattr(backend, "open"):
        classes = frozenset(backend.runtime_classes)
    else:
        return Listing(name, plugin, error="It has neither `targets` nor `open`.")
    return Listing(name, plugin, backend, int(backend.priority), classes)
