"""What an Engine has been taught, kept so that its successor can be taught the same.

Callers hold *names* of grammars and adapters, which last. An Engine's own handles last only as long as it does.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from runtime_host.scheduler import Job
from runtime_host.spec import Adapter, HostError

from .wire import Call, Command, Compile, Free, Teach, Unavailable


class _Grammar(int):
    """A name, which frees its grammar once nothing refers to it."""

    free: Callable[[int], object]

    def __del__(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.free(int(self))


class Standing:
    def __init__(self, release: Callable[[int], object]) -> None:
        """`release` is called, on any thread, with the name of a grammar that is no longer wanted."""
        self.teach: Teach | None = None
        self._release, self._names = release, count(1)
        self._grammars: dict[int, str] = {}
        self._adapters: dict[int, tuple[Path, str]] = {}
        self._neurons: set[tuple[int, int]] = set()
        self._handles: dict[int, int] = {}

    def outgoing(self, work: Any) -> Any:
        """With handles in place of names. Raises Unavailable for one that the Engine could not be taught again."""
        match work:
            case Job(generation=generation) if generation.grammar or generation.adapter:
                names = {kind: name for kind in ("grammar", "adapter") if (name := getattr(generation, kind))}
                for kind in (kind for kind, name in names.items() if name not in self._handles):
                    raise Unavailable(f"The {kind} could not be loaded again as it was, after the worker died.")
                handles: dict[str, Any] = {kind: self._handles[name] for kind, name in names.items()}
                return work._replace(generation=replace(generation, **handles))
            case Call(hook="lora_unload", arguments=[name]):
                return work._replace(arguments=[self._handles.get(name, 0)])
        return work

    def incoming(self, work: object, result: Any) -> Any:
        """Note what some work did. Returns its result, with names in place of handles."""
        match work:
            case Compile(_, source):
                name = _Grammar(self._name(result))
                name.free, self._grammars[int(name)] = self._release, source
                return name
            case Call(hook="lora_load", arguments=[Sequence() as folders]):
                adapters = [Adapter(self._name(handle), digest) for handle, digest in result]
                self._adapters |= {
                    name: (folder, digest) for (name, digest), folder in zip(adapters, folders, strict=True)
                }
                return adapters
            case Call(hook="lora_unload", arguments=[int(name)]):
                self._adapters.pop(name, None)
                self._handles.pop(name, None)
            case Call(hook="steering_register"):
                self._neurons.update(work.arguments[0])
        return result

    def free(self, name: int, send: Callable[[Command], None]) -> None:
        del self._grammars[name]
        if name in self._handles:
            send(Free(self._handles.pop(name)))

    def forget(self) -> None:
        """The Engine has gone."""
        self._handles.clear()

    async def restore(self, send: Callable[[Command], None], ask: Callable[[Any], Awaitable[Any]]) -> None:
        """Teach a new Engine. `ask` runs a Compile or a Call, and gives the Engine's own answer."""
        if self.teach:
            send(self.teach)
        if self._neurons:
            await ask(Call(0, "steering_register", [self._neurons]))
        for name, (folder, digest) in [*self._adapters.items()]:
            if not isinstance(loaded := await ask(Call(0, "lora_load", [[folder]])), HostError):
                if loaded[0].digest == digest:
                    self._handles[name] = loaded[0].handle
                else:
                    await ask(Call(0, "lora_unload", [loaded[0].handle]))
        for name, source in [*self._grammars.items()]:
            if not isinstance(handle := await ask(Compile(0, source)), HostError):
                if name in self._grammars:
                    self._handles[name] = handle
                else:
                    send(Free(handle))

    def _name(self, handle: int) -> int:
        self._handles[name := next(self._names)] = handle
        return name
