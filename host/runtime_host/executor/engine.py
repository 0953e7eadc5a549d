"""The Engine that every Device shares: it turns plans into batches, and results into events."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import cast

from runtime_host.spec import (
    Adapter,
    Batch,
    Certificate,
    Draw,
    Emit,
    EngineInfo,
    Exactness,
    Floats,
    Generation,
    HostError,
    Media,
    Obstacle,
    Overlapping,
    Segment,
    Size,
    StateError,
    Strategy,
    TickEvents,
    TickPlan,
    Tiling,
    Unsupported,
    check_plan,
    hookimpl,
    pages_for,
)

from .grammars import Grammar, Lexicon
from .keeper import Keeper
from .lane import Lane
from .overlap import run_ahead, steps_ahead
from .pages import Scope
from .programs import Programs
from .sight import Sight
from .spaces import Spaces
from .speculation import MOST_DRAFTS, Speculator
from .stages import Stages
from .state import State
from .validation import check_means

BETWEEN_DRAFTS = 4
"""The most steps that overlap before a strategy is asked for drafts again."""


class Executor(Keeper):
    def __init__(
        self,
        spaces: Spaces,
        programs: Programs,
        info: EngineInfo,
        strategies: Callable[[Strategy], Speculator],
        stages: Stages,
        identity: Callable[[], str],
        overlap: bool,
        sight: Sight | None,
    ) -> None:
        super().__init__(spaces, identity)
        self._load_strategy, self._stages, self._sight = strategies, stages, sight
        self._speculators: list[Speculator] = []
        self._device, self._programs, self._info = spaces.device, programs, info
        self._grammars: dict[int, Grammar] = {}
        self._sequence = 0
        self._overlap = overlap and isinstance(programs.prepare([Generation(1)]), Overlapping)

    @hookimpl
    def describe(self) -> EngineInfo:
        return self._info

    @hookimpl
    def tick(self, plan: TickPlan) -> TickEvents:
        slots, sight = range(len(self._speculators)), self._sight
        errands, image_token = (sight.errands, sight.vision.token) if sight else ({}, None)
        check_plan(plan, self._sequence, self._info, self._lanes, self._leases, slots, self._grammars, errands)
        check_means(plan, self._lanes, self._leases, self._spaces, self._programs)
        self._sequence = plan.sequence
        for retire in plan.retires:
            self._lanes.pop(retire.lane).state.close(retire.publish)
        for admit in plan.admits:
            state = None if admit.seed is None else self._leases.pop(admit.seed).state
            state = state or State(self._spaces, Scope(admit.generation.namespace, "lossless"))
            grammar = None if admit.generation.grammar is None else self._grammars[admit.generation.grammar]
            self._lanes[admit.lane] = Lane(admit, state, grammar, self._info.vocabulary, image_token)
        emits = {lane: Emit(lane) for lane, *_ in (*plan.decodes, *plan.prefills)}
        prefills = [(self._lanes[prefill.lane], prefill.rows) for prefill in plan.prefills]
        done, steps = 0, max((decode.steps for decode in plan.decodes), default=1)
        while done < steps and not any(emit.finish for emit in emits.values()):
            going = [decode for decode in plan.decodes if decode.steps > done]
            work, ran = [(self._lanes[decode.lane], 1) for decode in going], 1
            if prefills and not done:  # Such a step has no rows to spare for drafts.
                self._step(work + prefills, {}, emits)
                for prefill in plan.prefills:
                    if prefill.boundary:
                        self._lanes[prefill.lane].state.keep_boundary()
            elif work:
                ran = self._speculate(work, steps - done, min(decode.steps for decode in going) - done, emits)
            done += ran
        self._count_tick()
        news = [emit for emit in emits.values() if emit.tokens or emit.scores or emit.finish]
        return TickEvents(plan.sequence, news, sight.advance(plan.cancels, plan.errands) if sight else ())

    def _speculate(
        self, work: Sequence[tuple[Lane, int]], steps_left: int, together: int, emits: Mapping[int, Emit]
    ) -> int:
        """A decode step, with drafts if the pool has room for them on top of what the plan was promised.

        With no drafts, up to `together` steps may overlap. Returns how many ran.
        """
        drafts: dict[Lane, Sequence[int]] = {}
        active = []
        all_rows = int(min(self._info.tick_rows, len(work) + self._spaces.spare_drafts()))
        if self._pool.room >= len(work) * (1 + pages_for(steps_left + MOST_DRAFTS)):
            most = min(MOST_DRAFTS, all_rows // len(work) - 1)
            drafts = {lane: lane.forced_after((), most) for lane, _ in work if lane.guide and lane.strategy is None}
            for slot, speculator in enumerate(self._speculators):
                if lanes := [lane for lane, _ in work if lane.strategy == slot]:
                    rows = all_rows * len(lanes) // len(work)
                    drafts.update(zip(lanes, speculator.propose(lanes, rows), strict=True))
                    active.append(speculator)
        ran = 1
        if self._overlap and not any(drafts.values()):
            lanes = [lane for lane, _ in work]
            ran = min(together, all_rows // len(work), steps_ahead(lanes), BETWEEN_DRAFTS if active else together)
        if ran > 1:
            program = cast(Overlapping, self._programs.prepare([lane.generation for lane in lanes]))
            ran = run_ahead(self._programs, program, lanes, ran, emits)
        else:
            self._step(work, drafts, emits)
        for speculator in active:
            speculator.observe(ran)
        return ran

    def _step(
        self, work: Sequence[tuple[Lane, int]], drafts: Mapping[Lane, Sequence[int]], emits: Mapping[int, Emit]
    ) -> None:
        """Run the next `rows` tokens of each lane, and then its drafts: in one batch, and another for each probe."""
        work = sorted(work, key=lambda item: (_probe(item), item[0].generation.adapter or 0))
        for _, alike in groupby(work, _probe):
            self._run([*alike], drafts, emits)

    def _run(
        self, work: Sequence[tuple[Lane, int]], drafts: Mapping[Lane, Sequence[int]], emits: Mapping[int, Emit]
    ) -> None:
        generations = [lane.generation for lane, _ in work]
        try:
            program = self._programs.prepare(generations)
        except HostError as error:
            for lane, _ in work:
                lane.fail(emits[lane.id], str(error))
            return
        segments: list[Segment] = []
        tokens: list[int] = []
        picks: list[int] = []
        draws: list[Draw] = []
        seen: list[tuple[int, Floats]] = []
        ends = []
        for lane, rows in work:
            extra = drafts.get(lane, ())
            segments.append(lane.state.segment(lane.position, rows, len(extra)))
            for row, draw in lane.draws(rows, extra):
                picks.append(len(tokens) + row)
                draws.append(draw)
            if lane.bound:
                keys = enumerate(lane.state.tokens[lane.position : lane.position + rows], len(tokens))
                seen += ((row, lane.bound[key]) for row, key in keys if key in lane.bound)
            tokens += lane.tokens[lane.position : lane.position + rows]
            tokens += extra
            ends.append(len(draws))
        drawn = self._programs.run(program, Batch(segments, tokens, picks, draws), generations, ends, seen)
        for (lane, rows), start, end in zip(work, (0, *ends), ends, strict=False):
            lane.advance(rows, drafts.get(lane, ()), drawn[start:end], emits[lane.id])

    @hookimpl
    def forward_stage(self, tokens: Sequence[int], start: int, end: int | None, hidden: Floats | None) -> Floats | int:
        return self._stages.run(self._spaces, tokens, start, end, hidden)

    @property
    def _seeing(self) -> Sight:
        if not self._sight:
            raise Unsupported(self._info.capability("images"))
        return self._sight

    @hookimpl
    def media_probe(self, size: Size, brief: bool) -> Tiling:
        return self._seeing.vision.tiling(size, brief)

    @hookimpl
    def media_encode(self, errand: int, media: Media, namespace: str) -> None:
        self._seeing.open(errand, media, namespace)

    @hookimpl
    def media_bind(self, lane: int, handle: int) -> None:
        if lane not in self._lanes or handle not in self._seeing.held:
            raise StateError(Obstacle.UNKNOWN_HANDLE, f"There is no lane {lane}, or no encoding {handle}.")
        self._lanes[lane].bound.update(zip(*self._seeing.held[handle], strict=True))

    @hookimpl
    def media_release(self, handle: int) -> None:
        self._seeing.held.pop(handle, None)

    @hookimpl
    def lora_load(self, folders: Sequence[Path]) -> list[Adapter]:
        return self._programs.load(folders)

    @hookimpl
    def lora_unload(self, handle: int) -> None:
        if any(lane.generation.adapter == handle for lane in self._lanes.values()):
            raise StateError(Obstacle.BUSY, f"A lane is running with adapter {handle}.")
        self._programs.unload(handle)

    @hookimpl
    def steering_register(self, neurons: Collection[tuple[int, int]]) -> None:
        self._programs.steer(neurons)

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


def _probe(item: tuple[Lane, int]) -> str:
    probe = item[0].generation.probe
    return probe.of if probe else ""
