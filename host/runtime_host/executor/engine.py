"""The Engine that every Device shares: it turns plans into batches, and results into events."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count

from runtime_host.spec import (
    PAGE_TOKENS,
    SEED_LEASE_TICKS,
    Batch,
    Certificate,
    Device,
    Draw,
    Emit,
    EngineInfo,
    Exactness,
    Memory,
    Program,
    Seed,
    Segment,
    Strategy,
    TickEvents,
    TickPlan,
    hookimpl,
)

from .grammars import Grammar, Lexicon
from .lane import Lane, Lease
from .pages import PagePool, pages_for
from .speculation import MOST_DRAFTS, Speculator
from .validation import validate


class Executor:
    def __init__(
        self, device: Device, program: Program, info: EngineInfo, strategies: Callable[[Strategy], Speculator]
    ) -> None:
        self._load_strategy = strategies
        self._speculators: list[Speculator] = []
        self._device, self._program, self._info = device, program, info
        self._pool = PagePool(info.pages)
        self._lanes: dict[int, Lane] = {}
        self._leases: dict[int, Lease] = {}
        self._grammars: dict[int, Grammar] = {}
        self._handles = count(1)
        self._spaces = [space.name for space in info.spaces]
        self._ticks = self._sequence = 0

    @hookimpl
    def describe(self) -> EngineInfo:
        return self._info

    @hookimpl
    def memory(self) -> Memory:
        return self._pool.memory()

    @hookimpl
    def tick(self, plan: TickPlan) -> TickEvents:
        room, strategies = self._pool.room, len(self._speculators)
        validate(plan, self._sequence, self._lanes, self._leases, self._info, room, strategies, self._grammars)
        self._ticks, self._sequence = self._ticks + 1, plan.sequence
        for retire in plan.retires:
            self._lanes.pop(retire.lane).close(retire.publish)
        for admit in plan.admits:
            lease = None if admit.seed is None else self._leases.pop(admit.seed)
            grammar = None if admit.generation.grammar is None else self._grammars[admit.generation.grammar]
            self._lanes[admit.lane] = Lane(admit, lease, self._pool, grammar)
        emits = {lane: Emit(lane) for lane, *_ in (*plan.decodes, *plan.prefills)}
        prefills = [(self._lanes[prefill.lane], prefill.rows) for prefill in plan.prefills]
        steps = max((decode.steps for decode in plan.decodes), default=1)
        for done in range(steps):
            work = [(self._lanes[decode.lane], 1) for decode in plan.decodes if decode.steps > done]
            if prefills and not done:  # Such a step has no rows to spare for drafts.
                self._step(work + prefills, {}, emits)
            elif work:
                self._speculate(work, steps - done, emits)
            if any(emit.finish for emit in emits.values()):
                break
        for handle in [handle for handle, lease in self._leases.items() if lease.last_tick <= self._ticks]:
            self.seed_release(handle)
        return TickEvents(plan.sequence, [emit for emit in emits.values() if emit.tokens or emit.scores or emit.finish])

    def _speculate(self, work: Sequence[tuple[Lane, int]], steps_left: int, emits: Mapping[int, Emit]) -> None:
        """A decode step, with drafts if the pool has room for them on top of what the plan was promised."""
        drafts: dict[Lane, Sequence[int]] = {}
        active = []
        if self._pool.room >= len(work) * (1 + pages_for(steps_left + MOST_DRAFTS)):
            most = min(MOST_DRAFTS, self._info.tick_rows // len(work) - 1)
            drafts = {lane: lane.forced_after((), most) for lane, _ in work if lane.guide and lane.strategy is None}
            for slot, speculator in enumerate(self._speculators):
                if lanes := [lane for lane, _ in work if lane.strategy == slot]:
                    rows = self._info.tick_rows * len(lanes) // len(work)
                    drafts.update(zip(lanes, speculator.propose(lanes, rows), strict=True))
                    active.append(speculator)
        self._step(work, drafts, emits)
        for speculator in active:
            speculator.observe()

    def _step(
        self, work: Sequence[tuple[Lane, int]], drafts: Mapping[Lane, Sequence[int]], emits: Mapping[int, Emit]
    ) -> None:
        """Run the next `rows` tokens of each lane, and then its drafts, as one batch."""
        segments: list[Segment] = []
        tokens: list[int] = []
        picks: list[int] = []
        draws: list[Draw] = []
        ends = []
        for lane, rows in work:
            extra = drafts.get(lane, ())
            segments.append(lane.segment(self._spaces, lane.position, rows + len(extra)))
            for row, draw in lane.draws(rows, extra):
                picks.append(len(tokens) + row)
                draws.append(draw)
            tokens += lane.tokens[lane.position : lane.position + rows]
            tokens += extra
            ends.append(len(draws))
        drawn = self._program(Batch(segments, tokens, picks, draws)).drawn
        for (lane, rows), start, end in zip(work, (0, *ends), ends, strict=False):
            lane.advance(rows, drafts.get(lane, ()), drawn[start:end], emits[lane.id])

    @hookimpl
    def space_match(self, tokens: Sequence[int], namespace: str) -> int:
        return self._pool.match(tokens, namespace)[1]

    @hookimpl
    def seed_acquire(self, tokens: Sequence[int], namespace: str) -> Seed:
        pages, length = self._pool.match(tokens, namespace)
        partial = pages.pop() if length % PAGE_TOKENS else None
        for page in pages:
            self._pool.hold(page)
        if partial and self._pool.room:
            pages.append(self._pool.take())  # If this evicts the partial page itself, its state is in place already.
            for space in self._info.spaces if pages[-1].id != partial.id else ():
                self._device.write_page(space, pages[-1].id, self._device.read_page(space, partial.id))
        length, handle = min(length, len(pages) * PAGE_TOKENS), next(self._handles)
        self._leases[handle] = Lease(tuple(tokens[:length]), namespace, pages, self._ticks + SEED_LEASE_TICKS)
        return Seed(handle, length)

    @hookimpl
    def seed_release(self, handle: int) -> None:
        if lease := self._leases.pop(handle, None):
            self._pool.release(lease.pages)

    @hookimpl
    def strategy_register(self, strategy: Strategy) -> Certificate:
        self._speculators.append(speculator := self._load_strategy(strategy))
        # On a Device that is not exact, extra rows may change a rounding, and so which token some noise gives.
        exactness = Exactness.SEED_PATH_INVARIANT if self._device.exact is True else Exactness.DISTRIBUTION_EXACT
        return Certificate(len(self._speculators) - 1, speculator.name, exactness)

    @hookimpl
    def grammar_tokenizer(self, tokenizer: str, end_tokens: Collection[int]) -> None:
        self._lexicon = Lexicon(tokenizer, end_tokens, self._info.vocabulary)

    @hookimpl
    def grammar_create(self, source: str) -> int:
        handle = next(self._handles)
        self._grammars[handle] = Grammar(self._lexicon, source)
        return handle

    @hookimpl
    def grammar_free(self, handle: int) -> None:
        self._grammars.pop(handle, None)

    @hookimpl
    def close(self) -> None:
        self._device.close()
