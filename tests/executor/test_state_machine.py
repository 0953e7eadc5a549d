"""Any order of state operations leaks no page, evicts nothing pinned, and leaves every logprob as a cold run has it."""

from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import count

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from runtime_host.executor.state import State
from runtime_host.scheduler import Job
from runtime_host.spec import (
    PAGE_TOKENS,
    Admit,
    Decode,
    Generation,
    Obstacle,
    OpState,
    PlanRefused,
    Prefill,
    Refusal,
    Retire,
    Sampling,
    StateError,
    Strategy,
)
from support.engines import Driver, cpu_engine
from support.running import random_tokens
from support.tiny_models import save_tiny_model

MODELS = {
    "recurrent": ("qwen3_5_text", {}),
    "ring": ("gemma3_text", {"sliding_window": 40}),
    "only-ring": ("mistral", {"sliding_window": 33}),
    "paged": ("llama", {}),
}
TRUNK = random_tokens(140)
TEXTS = [TRUNK, TRUNK[:70] + random_tokens(70, 1), random_tokens(140, 2)]
REPLY = 9
prefixes = st.builds(lambda text, n: text[:n], st.sampled_from(TEXTS), st.sampled_from([140, 100, 64, 65, 33, 5]))
encodings = st.sampled_from(["lossless", "lossless", "lossless", "q8", "q4"])
picks = st.integers(0, 99)


def generation(precision="lossless"):
    return Generation(REPLY, Sampling(temperature=0.3), 5, alternatives=3, cache_precision=precision)


def one(items, pick):
    return list(items)[pick % len(items)]


class Machine(RuleBasedStateMachine):
    def __init__(self, engine, cold, seen):
        super().__init__()
        self.engine, self.inside, self.cold, self.seen = engine, engine.engine, cold, seen
        self.lanes, self.seeds, self.sequences, self.ops, self.snapshots = {}, {}, [], [], []
        self.tags, self.boundaries = count(), []

    def teardown(self):
        self.engine.run(retires=[Retire(lane) for lane in self.lanes])
        for seed in self.seeds:
            self.engine.seed_release(seed)
        for sequence in self.sequences:
            self.engine.sequence_free(sequence)
        self.engine.cache_evict(10**6, 0)
        assert self.engine.memory() == (0, 0, self.engine.describe().pages)
        assert self.inside._spaces.states == 0
        for boundary in list(self.inside._spaces._boundaries):
            self.inside._spaces._drop(boundary)
        assert not any(pool.holders for pool in self.inside._spaces.tails)

    def attempt(self, hook, *arguments):
        """The hook's result, or None if it was refused, which must change nothing."""
        before = self.engine.memory().held, self.inside._spaces.states
        try:
            result = getattr(self.engine, hook)(*arguments)
        except StateError:
            assert before == (self.engine.memory().held, self.inside._spaces.states)
            return None
        self.seen[hook] += 1
        return result

    def run(self, **lists):
        try:
            emits = self.engine.run(**lists)
        except PlanRefused as refused:
            assert refused.cause in (Refusal.NEEDS_REPLAN, Refusal.BUDGET, Refusal.STALE_SEED)
            return False
        for emit in emits:
            prompt, reply = self.lanes[emit.lane]
            reply += emit.tokens
            lane = self.inside._lanes[emit.lane]
            if lane.generation.cache_precision == "lossless" or lane.state.scope.taint == "lossless":
                assert reply == self.cold(tuple(prompt))[: len(reply)]
                self.seen["checked"] += 1
        return True

    def open_lane(self, prompt, precision, seed, strategy, rows, boundary=True):
        lane = next(self.tags)
        if self.run(admits=[Admit(lane, prompt, generation(precision), seed and seed.handle, strategy=strategy)]):
            self.lanes[lane] = prompt, []
            self.seen["seeded"] += bool(seed and seed.length)
            self.prefill(list(self.lanes).index(lane), rows, boundary)

    @rule(prompt=prefixes, precision=encodings, strategy=st.sampled_from([None, 0, 1]), rows=st.integers(1, 200))
    def admit(self, prompt, precision, strategy, rows):
        if len(self.lanes) == self.engine.describe().max_lanes:
            self.retire(0, True)
        seed = self.engine.seed_acquire(prompt[:-1], "", precision)
        assert seed.length <= self.engine.space_match(prompt[:-1], "", precision)
        self.open_lane(prompt, precision, seed, strategy, rows)
        self.engine.seed_release(seed.handle)

    @precondition(lambda self: self.lanes)
    @rule(pick=picks, rows=st.integers(1, 200), boundary=st.booleans())
    def prefill(self, pick, rows, boundary):
        lane = self.inside._lanes[one(self.lanes, pick)]
        if (left := lane.prefill_end - lane.position) > 0:
            self.run(prefills=[Prefill(lane.id, lane.position, min(rows, left), boundary)])
            self.boundaries += [lane.position] * boundary

    @precondition(lambda self: self.lanes)
    @rule(steps=st.integers(1, 4))
    def decode(self, steps):
        lanes = self.inside._lanes.values()
        ready = [lane for lane in lanes if lane.position >= lane.prefill_end and not lane.finished]
        self.run(decodes=[Decode(lane.id, steps) for lane in ready])

    @precondition(lambda self: self.lanes)
    @rule(pick=picks, publish=st.booleans())
    def retire(self, pick, publish):
        self.engine.run(retires=[Retire(lane := one(self.lanes, pick), publish)])
        del self.lanes[lane]

    @rule(tokens=prefixes, precision=encodings)
    def acquire(self, tokens, precision):
        self.seeds[self.engine.seed_acquire(tokens, "", precision).handle] = None

    @precondition(lambda self: self.seeds)
    @rule(pick=picks)
    def release(self, pick):
        self.engine.seed_release(seed := one(self.seeds, pick))
        del self.seeds[seed]

    @rule(tokens=prefixes, taint=encodings)
    def create(self, tokens, taint):
        if held := self.attempt("sequence_create", tokens, "", taint):
            self.sequences.append(held.sequence)

    @precondition(lambda self: self.lanes)
    @rule(pick=picks)
    def fork(self, pick):
        if held := self.attempt("sequence_fork", one(self.lanes, pick)):
            self.sequences.append(held.sequence)

    @precondition(lambda self: self.sequences)
    @rule(pick=picks, hook=st.sampled_from(["sequence_publish", "sequence_free"]))
    def publish_or_free(self, pick, hook):
        self.attempt(hook, sequence := one(self.sequences, pick))
        if hook == "sequence_free":
            self.sequences.remove(sequence)

    @precondition(lambda self: self.sequences)
    @rule(pick=picks, choice=picks)
    def trim(self, pick, choice):
        self.attempt("space_trim", one(self.sequences, pick), one([*self.boundaries, 0, 33], choice))

    @precondition(lambda self: self.sequences)
    @rule(pick=picks, precision=encodings)
    def adopt(self, pick, precision):
        if seed := self.attempt("seed_adopt", sequence := one(self.sequences, pick)):
            self.sequences.remove(sequence)
            if len(self.lanes) == self.engine.describe().max_lanes:
                self.retire(0, False)
            tokens = self.inside._leases[seed.handle].state.tokens[: seed.length]
            self.open_lane([*tokens, 7, 8], precision, seed, None, 2)
            self.engine.seed_release(seed.handle)

    def start(self, finish, hook, *arguments, size=None):
        if op := self.attempt(hook, *arguments):
            self.ops.append((op, hook, size))
            self.pump(10**9 if finish else 1)

    @precondition(lambda self: self.sequences)
    @rule(pick=picks, span=st.sampled_from([(0, None), (0, 32), (32, None)]), encoding=encodings, finish=st.booleans())
    def snapshot(self, pick, span, encoding, finish):
        arguments = one(self.sequences, pick), *span, encoding
        self.start(finish, "space_snapshot", *arguments, size=self.attempt("space_export_size", *arguments))

    @precondition(lambda self: self.snapshots)
    @rule(pick=picks, fresh=st.booleans(), taint=encodings, finish=st.booleans())
    def restore(self, pick, fresh, taint, finish):
        if fresh:
            self.create([], taint)
        if self.sequences:
            self.start(finish, "space_restore", self.sequences[-1], one(self.snapshots, pick))

    @precondition(lambda self: self.sequences)
    @rule(pick=picks, encoding=encodings, finish=st.booleans(), evict=st.booleans())
    def demote_or_promote(self, pick, encoding, finish, evict):
        if isinstance(self.inside._sequences[sequence := one(self.sequences, pick)], State):
            self.start(finish, "space_demote", sequence, encoding)
        self.evict(100 * evict, 0)
        self.start(finish, "space_promote", sequence)

    @precondition(lambda self: self.ops)
    @rule(most=st.sampled_from([1, 20_000, 10**9]))
    def pump(self, most):
        self.engine.pump(most)
        for entry in list(self.ops):
            op, hook, size = entry
            status = self.engine.op_poll(op)
            if status.state not in (OpState.PENDING, OpState.RUNNING):
                self.ops.remove(entry)
                self.seen[hook, status.state] += 1
                assert (status.state == OpState.FAILED) == bool(status.error)
                assert hook == "space_restore" or not status.error or status.error.cause == Obstacle.NO_ROOM
            if status.snapshot:
                assert len(status.snapshot) == size
                self.snapshots.append(status.snapshot)

    @precondition(lambda self: self.ops)
    @rule(pick=picks)
    def cancel(self, pick):
        self.engine.op_cancel(one(self.ops, pick)[0])
        self.pump(0)

    @rule(tokens=prefixes)
    def unpublish(self, tokens):
        self.engine.unpublish(tokens, "")

    @rule(most=st.integers(0, 5), protected=st.integers(0, 5))
    def evict(self, most, protected):
        cached = self.engine.memory().cached
        evicted = self.engine.cache_evict(most, protected)
        assert self.engine.memory().cached == cached - evicted == max(cached - most, min(cached, protected))

    @rule(tokens=prefixes)
    def stage(self, tokens):
        with suppress(StateError):
            self.engine.forward_stage(tokens, 0, 1, None)

    @invariant()
    def every_page_is_accounted_for(self):
        inside = self.inside
        states = [lane.state for lane in inside._lanes.values()]
        states += [lease.state for lease in inside._leases.values() if lease.state]
        states += [state for state in inside._sequences.values() if isinstance(state, State)]
        for state in states:
            whole = state.position // PAGE_TOKENS
            assert inside._pool.match(state.tokens[: whole * PAGE_TOKENS], state.scope)[0] == state.pages[:whole]
        if inside._ops:  # Ops hold pages of their own.
            return
        holders = Counter(page for state in states for page in state.pages)
        assert all(page.holders == times for page, times in holders.items())
        assert len({page.id for page in holders}) == len(holders) == self.engine.memory().held
        tails = [tail for owner in (*states, *inside._spaces._boundaries) for tail in owner.tails]
        for pool in inside._spaces.tails:
            assert pool.holders == Counter(page for tail in tails if tail.pool is pool for page in tail.pages)
            assert all(0 <= page < pool.size for page in pool.holders)


def tour(machine):
    """One path through every operation, whichever ones the random paths favour."""
    for name, *arguments in [
        ("admit", TRUNK, "lossless", 1, 45),
        ("prefill", 0, 55, True),
        ("fork", 0),
        ("trim", 0, 0),
        ("snapshot", 0, (0, None), "lossless", True),
        ("retire", 0, False),
        ("demote_or_promote", 0, "lossless", True, True),
        ("publish_or_free", 0, "sequence_publish"),
        ("adopt", 0, "lossless"),
        ("retire", 0, False),
        ("evict", 100, 0),
        ("restore", 0, True, "lossless", True),
        ("adopt", 0, "lossless"),
        ("decode", 4),
    ]:
        getattr(machine, name)(*arguments)
        machine.every_page_is_accounted_for()
    machine.teardown()


@pytest.mark.parametrize("name", MODELS)
def test_state_operations_in_any_order(name, tmp_path):
    folder = save_tiny_model(tmp_path, MODELS[name][0], dtype="bfloat16", **MODELS[name][1])
    plain, engine = Driver(cpu_engine(folder, 1)), Driver(cpu_engine(folder, 1, kv_tokens=512, max_lanes=2))
    for strategy in ("prompt_lookup", "self_draft"):
        engine.strategy_register(Strategy(strategy))
    cold, seen = cache(lambda prompt: plain.alone(Job(0, prompt, generation())).tokens), Counter()
    limits = settings(
        max_examples=60,
        stateful_step_count=60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    tour(Machine(engine, cold, seen))
    toured = seen.copy()
    run_state_machine_as_test(lambda: Machine(engine, cold, seen), settings=limits)
    plain.close()
    engine.close()

    done = [(f"space_{op}", OpState.DONE) for op in ("snapshot", "restore", "demote", "promote")]
    assert all(toured[each] for each in ("checked", "seed_adopt", "space_trim", "sequence_publish", *done)), toured
    assert (seen - toured)["checked"] > 20
