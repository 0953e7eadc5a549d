"""The Engine."""

import re
from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import litert_lm
from llguidance import LLMatcher

from runtime_host.spec import (
    SEED_LEASE_TICKS,
    Emit,
    Encoding,
    EngineInfo,
    Finish,
    GrammarError,
    Memory,
    Seed,
    TickEvents,
    TickPlan,
    Unsupported,
    check_plan,
    hookimpl,
)

from .lane import Lane, Lease, Loaded
from .prefixes import Prefixes

ONE_RULE = re.compile(r"start: (?:%json (\{.*\})|/((?:[^/\\]|\\.)*)/)\s*", re.DOTALL)


class LiteRtEngine:
    def __init__(self, model: Loaded, info: EngineInfo) -> None:
        self._model, self._info = model, info
        self._prefixes = Prefixes()
        self._lanes: dict[int, Lane] = {}
        self._leases: dict[int, Lease] = {}
        self._constraints: dict[int, Any] = {}
        self._handles = count(1)
        self._ticks = self._sequence = 0

    @hookimpl
    def describe(self) -> EngineInfo:
        return self._info

    @hookimpl
    def memory(self) -> Memory:
        """A page is a whole context, since the library has no smaller part of its state."""
        held, cached = int(bool(self._lanes or self._leases)), len(self._prefixes.trails)
        return Memory(held, cached, self._info.pages - held - cached)

    @hookimpl
    def tick(self, plan: TickPlan) -> TickEvents:
        check_plan(plan, self._sequence, self._info, self._lanes, self._leases, grammars=self._constraints)
        self._ticks, self._sequence = self._ticks + 1, plan.sequence
        for retire in plan.retires:
            self._retire(self._lanes.pop(retire.lane))
        for admit in plan.admits:
            lease = None if admit.seed is None else self._leases.pop(admit.seed)
            constraint = self._constraints.get(admit.generation.grammar or 0)
            self._lanes[admit.lane] = Lane(self._model, admit, lease, constraint)
        work = [(each.lane, Lane.prefill, each.rows) for each in plan.prefills]
        emits = []
        for tag, run, amount in (*work, *((each.lane, Lane.decode, each.steps) for each in plan.decodes)):
            emit = Emit(tag)
            try:
                run(self._lanes[tag], amount, emit)
            except (RuntimeError, ValueError, Unsupported) as error:
                emit.finish, emit.error = Finish.ERROR, " ".join(str(error).split())
            self._lanes[tag].finished = emit.finish is not None
            emits += [emit] if emit.tokens or emit.finish else []
        for handle in [handle for handle, lease in self._leases.items() if lease.last_tick <= self._ticks]:
            self.seed_release(handle)
        return TickEvents(plan.sequence, emits)

    def _retire(self, lane: Lane) -> None:
        lane.close()
        if lane.trail.sessions:
            self._prefixes.keep(lane.trail)

    @hookimpl
    def space_match(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> int:
        return self._prefixes.match(tokens, namespace)[0]

    @hookimpl
    def seed_acquire(self, tokens: Sequence[int], namespace: str, precision: Encoding) -> Seed:
        length, trail = self._prefixes.match(tokens, namespace)
        if trail:
            self._prefixes.keep(trail)
        session, handle = trail.sessions[length].clone() if trail else None, next(self._handles)
        self._leases[handle] = Lease(tuple(tokens[:length]), namespace, session, self._ticks + SEED_LEASE_TICKS)
        return Seed(handle, length)

    @hookimpl
    def seed_release(self, handle: int) -> None:
        if lease := self._leases.pop(handle, None):
            lease.close()

    @hookimpl
    def grammar_tokenizer(self, tokenizer: str, end_tokens: Collection[int]) -> None:
        """The library has its own."""

    @hookimpl
    def grammar_create(self, source: str) -> int:
        if not (rule := ONE_RULE.fullmatch(source)) or self._info.capability("schemas") is not True:
            raise GrammarError(str(self._info.capability("grammars")))
        if problem := LLMatcher.validate_grammar(source):
            raise GrammarError(" ".join(problem.split()))
        handle, formats = next(self._handles), litert_lm.ResponseFormat
        self._constraints[handle] = formats.json(rule[1]) if rule[1] else formats.regex(rule[2])
        return handle

    @hookimpl
    def grammar_free(self, handle: int) -> None:
        self._constraints.pop(handle, None)

    @hookimpl
    def close(self) -> None:
        """The library crashes if it is closed before its sessions."""
        while self._lanes:
            self._retire(self._lanes.popitem()[1])
        for handle in list(self._leases):
            self.seed_release(handle)
        self._prefixes.close()
        self._model.library.close()
