"""The backend under test, and a way to drive its Engines by hand."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, cast

from runtime_host.chat.defaults import ModelText, read_model_text
from runtime_host.routing import discover, resolve
from runtime_host.routing.choice import named
from runtime_host.routing.router import Router
from runtime_host.spec import (
    Admit,
    Artifact,
    Decode,
    Emit,
    Engine,
    EngineInfo,
    Generation,
    LoadError,
    Options,
    Prefill,
    Retire,
    Sampling,
    TickPlan,
)

from .rules import Breach, expect, expect_equal
from .tiny import save_tiny_model

STORY = (
    "The tide came in over the flats and the birds went up all at once, and the boy who had been counting them since "
    "dawn put down his pencil, picked up his boots and walked home along the sea wall to tell his sister what he saw."
)
PROMPT_TOKENS, REPLY_TOKENS, CHUNK = 70, 6, 45
NEAR = 0.05
"""Logprobs this close may change places in an Engine that is not exact."""


class Driver:
    """An Engine whose plans are numbered for it, and whose emits are gathered by lane."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.info = engine, engine.describe()
        self.sequence, self.lanes = 0, count(1)
        self.emits: dict[int, Emit] = {}

    def tick(self, **lists: Any) -> None:
        events = self.engine.tick(TickPlan(self.sequence + 1, **lists))
        self.sequence += 1
        expect_equal(events.sequence, self.sequence, "the number of a plan's events")
        for new in events.emits:
            emit = self.emits.setdefault(new.lane, Emit(new.lane))
            expect(emit.finish is None, f"lane {new.lane} went on after its finish")
            expect(new.error is None, f"lane {new.lane} ended with the error: {new.error}")
            emit.tokens, emit.scores, emit.finish = emit.tokens + new.tokens, emit.scores + new.scores, new.finish

    def admit(self, tokens: Sequence[int], generation: Generation, **fields: Any) -> int:
        self.tick(admits=[Admit(lane := next(self.lanes), tokens, generation, **fields)])
        self.emits[lane] = Emit(lane)
        return lane

    def prefill(self, lane: int, start: int, end: int, chunk: int = CHUNK) -> None:
        chunk = min(chunk, self.info.tick_rows)
        for at in range(start, end, chunk):
            self.tick(prefills=[Prefill(lane, at, min(chunk, end - at), boundary=True)])

    def finish(self, lane: int, steps: int = 1) -> Emit:
        """Decode to the end, and retire."""
        for _ in range(self.info.context):
            if self.emits[lane].finish:
                self.tick(retires=[Retire(lane)])
                return self.emits.pop(lane)
            self.tick(decodes=[Decode(lane, steps)])
        raise Breach(f"lane {lane} never finished")

    def reply(
        self, tokens: Sequence[int], generation: Generation, start: int = 0, chunk: int = CHUNK, **fields: Any
    ) -> Emit:
        lane = self.admit(tokens, generation, **fields)
        self.prefill(lane, start, len(tokens), chunk)
        return self.finish(lane)

    def errands(self, hook: str, arguments: Mapping[int, object]) -> dict[int, Any]:
        """Open an errand for each argument, and tick until all have their results."""
        for errand, argument in arguments.items():
            getattr(self.engine, hook)(errand, argument)
        results: dict[int, Any] = {}
        for _ in range(len(arguments) * self.info.context):
            self.sequence += 1
            plan = TickPlan(self.sequence, errands=[errand for errand in arguments if errand not in results])
            for errand, result in self.engine.tick(plan).outcomes:
                expect(not isinstance(result, Exception), f"an errand ended with: {result}")
                results[errand] = result
            if len(results) == len(arguments):
                return results
        raise Breach("an errand never ended")

    def can(self, capability: str) -> bool:
        return self.info.capability(capability) is True

    def expect_same(self, found: Emit, wanted: Emit, what: str, exactly: bool | None = None) -> None:
        """Bit for bit in an exact Engine. In another, the replies may part where two tokens were nearly tied."""
        if self.can("exact") if exactly is None else exactly:
            return expect_equal((found.tokens, found.scores), (wanted.tokens, wanted.scores), what)
        for at, (one, other) in enumerate(zip(found.tokens, wanted.tokens, strict=False)):
            if one.logprob is not None and other.logprob is not None:
                expect(abs(one.logprob - other.logprob) < NEAR, f"{what} has {one} at {at}, not {other}")
            elif not at:
                expect_equal(one.token, other.token, f"the first token of {what}")
            if one.token != other.token:
                return None
        return expect_equal(len(found.tokens), len(wanted.tokens), f"the length of {what}")

    def expect_idle(self, when: str) -> None:
        memory = self.engine.memory()
        expect_equal(memory.held, 0, f"the number of pages held {when}")
        expect_equal(sum(memory), self.info.pages, f"the sum of held, cached and free pages {when}")


class Subject:
    """A model is needed only by a backend that cannot read the kit's own, which is in safetensors."""

    def __init__(self, name: str, model: str | None = None) -> None:
        self.listings = discover()
        self.listing = named(self.listings, name)[0]
        if (verdict := self.listing.probe()) is not True:
            raise LoadError(f"{name} cannot run here. {verdict}")
        if not model and "safetensors" not in self.listing.runtime_classes:
            kinds = " or ".join(sorted(self.listing.runtime_classes))
            raise LoadError(f"{name} cannot read the kit's own model. Name a small {kinds} model with --model.")
        self.own_model = not model
        self._folder, self._engines = tempfile.TemporaryDirectory(), ExitStack()
        self.artifact = resolve(model) if model else Artifact(save_tiny_model(Path(self._folder.name, "model")))

    def close(self) -> None:
        self._folder.cleanup()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Closes the Engines that were opened meanwhile."""
        with self._engines:
            yield

    def engine(self, backend: str | None = None, artifact: Artifact | None = None, **options: Any) -> Engine:
        """Opened as a server would open it. The caller closes it."""
        router = Router(artifact or self.artifact, Options(**options), backend or self.listing.name)
        return cast(Engine, router.open(self.listings).engine)

    def open(self, backend: str | None = None, artifact: Artifact | None = None, **options: Any) -> Driver:
        self._engines.callback((engine := self.engine(backend, artifact, **options)).close)
        return Driver(engine)

    @cached_property
    def info(self) -> EngineInfo:
        return self.open().info

    @cached_property
    def text(self) -> ModelText:
        embedded: Any = getattr(self.listing.backend, "text_files", lambda artifact: {})
        return read_model_text(self.artifact, embedded(self.artifact))

    def prompt(self, variant: int = 0) -> list[int]:
        """More than two pages, where the context allows. No two variants begin alike."""
        words = (STORY.split() * 8)[variant * 5 :]
        tokens: list[int] = self.text.tokenizer.encode(" ".join(words), add_special_tokens=False)
        return tokens[: min(PROMPT_TOKENS, self.info.context // 2)]

    def greedy(self, **fields: Any) -> Generation:
        """With logprobs if the Engine has them, since they show a difference that tokens may hide."""
        alternatives = 2 if self.info.capability("logprobs") is True else None
        usual = {"sampling": Sampling(temperature=0), "alternatives": alternatives, "stop_tokens": self.text.end_tokens}
        return Generation(**{"max_tokens": REPLY_TOKENS, **usual, **fields})


def tokens_of(emit: Emit) -> list[int]:
    return [drawn.token for drawn in emit.tokens]
