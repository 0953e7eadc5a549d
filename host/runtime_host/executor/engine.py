"""The Engine that every Device shares: it turns plans into batches, and results into events."""

from collections.abc import Sequence
from itertools import count

from runtime_host.spec import (
    PAGE_TOKENS,
    SEED_LEASE_TICKS,
    Batch,
    Device,
    Draw,
    Emit,
    EngineInfo,
    Extent,
    Memory,
    Program,
    Seed,
    Segment,
    TickEvents,
    TickPlan,
    hookimpl,
)

from .lane import Lane, Lease
from .pages import PagePool
from .validation import validate


class Executor:
    def __init__(self, device: Device, program: Program, info: EngineInfo) -> None:
        self._device, self._program, self._info = device, program, info
        self._pool = PagePool(info.pages)
        self._lanes: dict[int, Lane] = {}
        self._leases: dict[int, Lease] = {}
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
        validate(plan, self._sequence, self._lanes, self._leases, self._info, self._pool.room)
        self._ticks, self._sequence = self._ticks + 1, plan.sequence
        for retire in plan.retires:
            self._lanes.pop(retire.lane).close(retire.publish)
        for admit in plan.admits:
            lease = None if admit.seed is None else self._leases.pop(admit.seed)
            self._lanes[admit.lane] = Lane(admit, lease, self._pool)
        work = [(self._lanes[decode.lane], 1) for decode in plan.decodes]
        work += [(self._lanes[prefill.lane], prefill.rows) for prefill in plan.prefills]
        emits = {lane: Emit(lane.id) for lane, _ in work}
        for done in count(1):
            if not work:
                break
            self._step(work, emits)
            more = (self._lanes[decode.lane] for decode in plan.decodes if decode.steps > done)
            work = [(lane, 1) for lane in more if not lane.finished]
        for handle in [handle for handle, lease in self._leases.items() if lease.last_tick <= self._ticks]:
            self.seed_release(handle)
        return TickEvents(plan.sequence, [emit for emit in emits.values() if emit.tokens or emit.scores or emit.finish])

    def _step(self, work: Sequence[tuple[Lane, int]], emits: dict[Lane, Emit]) -> None:
        """Run the next `rows` tokens of each lane as one batch."""
        segments: list[Segment] = []
        tokens: list[int] = []
        picks: list[int] = []
        draws: list[Draw] = []
        ends = []
        for lane, rows in work:
            length = lane.position + rows
            if length > len(lane.pages) * PAGE_TOKENS:
                lane.resize(length)
            segments.append(Segment(lane.position, rows, dict.fromkeys(self._spaces, Extent(lane.table, length))))
            for row, draw in lane.draws(rows, ()):
                picks.append(len(tokens) + row)
                draws.append(draw)
            tokens += lane.tokens[lane.position : length]
            ends.append(len(draws))
        drawn = self._program(Batch(segments, tokens, picks, draws)).drawn
        for (lane, rows), start, end in zip(work, (0, *ends), ends, strict=False):
            lane.advance(rows, (), drawn[start:end], emits[lane])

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
    def close(self) -> None:
        self._device.close()
