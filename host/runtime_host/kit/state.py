"""Rules for cached prefixes, and for state outside lanes."""

from collections.abc import Sequence

from runtime_host.spec import SEED_LEASE_TICKS, Emit, Held, Obstacle, OpState, OpStatus, Refusal, Retire, Seed

from .rules import Breach, Topic, expect, expect_equal, refused
from .subject import CHUNK, Driver, Subject

SEEDS = Topic("seeds", "seeds", "seeds")
STATE = Topic("state", "state", "state", "seeds")
MOST_PUMPS = 10_000


def _cached(subject: Subject) -> tuple[Driver, list[int], Emit]:
    """An Engine that has answered one prompt."""
    driver, prompt = subject.open(), subject.prompt()
    return driver, prompt, driver.reply(prompt, subject.greedy(), chunk=min(CHUNK, len(prompt) - 5))


def _acquire(driver: Driver, prompt: Sequence[int]) -> Seed:
    seed = driver.engine.seed_acquire(prompt[:-1], "", "lossless")
    expect(0 < seed.length < len(prompt), f"a seed for a cached prompt has {seed.length} tokens")
    return seed


def _resume(subject: Subject, driver: Driver, seed: Seed, wanted: Emit, what: str) -> None:
    found = driver.reply(subject.prompt(), subject.greedy(), start=seed.length, seed=seed.handle)
    driver.expect_same(found, wanted, f"the reply from {what}")


@SEEDS.rule("Engine.seed_acquire")
def reuse(subject: Subject) -> None:
    """A prompt that has run is cached, and a lane that starts from its seed gives the same reply."""
    driver, prompt, wanted = _cached(subject)
    before, matched = driver.engine.memory(), driver.engine.space_match(prompt[:-1], "", "lossless")
    expect_equal(driver.engine.memory(), before, "the memory after space_match")
    expect_equal((seed := _acquire(driver, prompt)).length, matched, "the seed's length, beside space_match's,")
    _resume(subject, driver, seed, wanted, "a seed")
    driver.expect_idle("once the seeded lane is retired")


@SEEDS.rule("Generation")
def isolation(subject: Subject) -> None:
    """A match holds only the tokens that are the same, and only within one namespace."""
    driver, prompt, _ = _cached(subject)
    expect_equal(driver.engine.space_match(prompt[:-1], "other", "lossless"), 0, "the match in another namespace")
    expect_equal(driver.engine.seed_acquire(prompt[:-1], "other", "lossless").length, 0, "a seed in another namespace")
    changed = [*prompt[:7], prompt[7] ^ 1, *prompt[8:-1]]
    length = driver.engine.space_match(changed, "", "lossless")
    expect(length <= 7, f"a prompt that differs from the 8th token on matches for {length}")


@SEEDS.rule("Seed")
def leases(subject: Subject) -> None:
    """A seed serves one lane whose tokens it begins, and lapses after SEED_LEASE_TICKS ticks, and no sooner."""
    (driver, prompt, wanted), greedy = _cached(subject), subject.greedy()
    seed = _acquire(driver, prompt)
    with refused(Refusal.STALE_SEED, "a seed for other tokens"):
        driver.admit(subject.prompt(1), greedy, seed=seed.handle)
    for _ in range(SEED_LEASE_TICKS - 1):
        driver.tick()
    _resume(subject, driver, seed, wanted, "a seed in its last tick")
    used = _acquire(driver, prompt)
    driver.tick(retires=[Retire(driver.admit(prompt, greedy, seed=used.handle))])
    driver.engine.seed_release((released := _acquire(driver, prompt)).handle)
    driver.engine.seed_release(released.handle)
    driver.expect_idle("after a seed is released")
    for what, stale in {"a used seed": used, "a released seed": released}.items():
        with refused(Refusal.STALE_SEED, what):
            driver.admit(prompt, greedy, seed=stale.handle)
    lapsed = _acquire(driver, prompt)
    for _ in range(SEED_LEASE_TICKS):
        driver.tick()
    with refused(Refusal.STALE_SEED, "a lapsed seed"):
        driver.admit(prompt, greedy, seed=lapsed.handle)
    driver.expect_idle("after a seed has lapsed")


def _forked(subject: Subject) -> tuple[Driver, Held, Emit]:
    """A sequence of all but the last few tokens of the prompt, whose lane then ran on, and is in no cache."""
    driver, prompt = subject.open(), subject.prompt()
    lane = driver.admit(prompt, subject.greedy())
    driver.prefill(lane, 0, length := len(prompt) - 3)
    held = driver.engine.sequence_fork(lane)
    expect_equal(held[1:], (length, True), "a fork's length and completeness")
    driver.prefill(lane, length, len(prompt))
    wanted = driver.finish(lane)
    driver.engine.cache_evict(driver.info.pages, 0)
    return driver, held, wanted


def _ended(driver: Driver, op: int, state: OpState = OpState.DONE) -> OpStatus:
    for _ in range(MOST_PUMPS):
        if (status := driver.engine.op_poll(op)).state not in (OpState.PENDING, OpState.RUNNING):
            expect(status.state == state, f"an op is {status.state}, not {state} ({status.error or 'no error'})")
            return status
        driver.engine.pump(1 << 20)
    raise Breach("an op never ended")


def _snapshot(driver: Driver, held: Held) -> bytes:
    size = driver.engine.space_export_size(held.sequence, 0, None, "lossless")
    snapshot = _ended(driver, driver.engine.space_snapshot(held.sequence, 0, None, "lossless")).snapshot or b""
    expect_equal(len(snapshot), size, "a snapshot's size, beside space_export_size,")
    return snapshot


@STATE.rule("StateHooks.sequence_fork")
def fork(subject: Subject) -> None:
    """A fork is untouched by what its lane does next, and a lane that adopts it gives the same reply."""
    driver, held, wanted = _forked(subject)
    _resume(subject, driver, driver.engine.seed_adopt(held.sequence), wanted, "a fork")
    with refused(Obstacle.UNKNOWN_HANDLE, "adopting a sequence twice"):
        driver.engine.seed_adopt(held.sequence)
    driver.expect_idle("once a fork is used up")


@STATE.rule("StateHooks.space_restore")
def snapshots(subject: Subject) -> None:
    """A lossless snapshot, restored in another Engine of the same identity, gives the same reply."""
    (driver, held, wanted), other = _forked(subject), subject.open()
    expect_equal(other.engine.state_identity(), driver.engine.state_identity(), "a second Engine's identity")
    sequence = other.engine.sequence_create([], "", "lossless").sequence
    _ended(other, other.engine.space_restore(sequence, _snapshot(driver, held)))
    expect_equal((seed := other.engine.seed_adopt(sequence)).length, held.length, "the restored length")
    _resume(subject, other, seed, wanted, "a restored snapshot")


@STATE.rule("StateHooks.space_restore")
def bad_snapshots(subject: Subject) -> None:
    """A snapshot that is corrupt, torn or from another namespace is refused."""
    (driver, held, _), other = _forked(subject), subject.open()
    flipped = bytearray(good := _snapshot(driver, held))
    flipped[len(flipped) // 2] ^= 1
    cases = {"a changed bit": (flipped, ""), "a missing end": (good[:-1], ""), "another namespace": (good, "other")}
    for what, (snapshot, namespace) in cases.items():
        sequence = other.engine.sequence_create([], namespace, "lossless").sequence
        with refused(Obstacle.BAD_SNAPSHOT, f"a snapshot with {what}"):
            raise _ended(other, other.engine.space_restore(sequence, bytes(snapshot)), OpState.FAILED).error or Breach()
        other.engine.sequence_free(sequence)
    other.expect_idle("after restores have failed")


@STATE.rule("StateHooks.space_demote")
def demotion(subject: Subject) -> None:
    """A demoted sequence holds no pages, comes back as it was, and if it was rounded, serves no lossless lane."""
    for encoding in "lossless", "q8":
        driver, held, wanted = _forked(subject)
        _ended(driver, driver.engine.space_demote(held.sequence, "q8" if encoding == "q8" else "lossless"))
        driver.expect_idle("while a sequence is demoted")
        driver.engine.cache_evict(driver.info.pages, 0)
        _ended(driver, driver.engine.space_promote(held.sequence))
        if encoding == "lossless":
            _resume(subject, driver, driver.engine.seed_adopt(held.sequence), wanted, "a promoted sequence")
            continue
        driver.engine.sequence_publish(held.sequence)
        matches = [driver.engine.space_match(subject.prompt(), "", precision) for precision in ("lossless", "q8")]
        expect_equal(matches, [0, held.length], "the match of rounded state, for a lossless lane and a q8 one,")


@STATE.rule("StateHooks.op_cancel")
def ops(subject: Subject) -> None:
    """An op moves only when pumped, keeps its sequence busy, can be cancelled, and is reported once."""
    driver, held, wanted = _forked(subject)
    op = driver.engine.space_demote(held.sequence, "lossless")
    driver.tick()
    expect_equal(driver.engine.op_poll(op).state, OpState.PENDING, "an op that was never pumped")
    with refused(Obstacle.BUSY, "adopting a sequence with an op in flight"):
        driver.engine.seed_adopt(held.sequence)
    driver.engine.op_cancel(op)
    _ended(driver, op, OpState.CANCELLED)
    with refused(Obstacle.UNKNOWN_HANDLE, "polling an op whose end was reported"):
        driver.engine.op_poll(op)
    _resume(subject, driver, driver.engine.seed_adopt(held.sequence), wanted, "a sequence whose op was cancelled")


@STATE.rule("StateHooks.cache_evict")
def eviction(subject: Subject) -> None:
    """Eviction keeps to its limits and spares what a seed pins, and `unpublish` drops what is not pinned."""
    driver, prompt, wanted = _cached(subject)
    engine, everything = driver.engine, driver.info.pages
    driver.reply(subject.prompt(1), subject.greedy())
    seed = _acquire(driver, prompt)
    cached = engine.memory().cached
    expect_equal((engine.cache_evict(1, 0), engine.memory().cached), (1, cached - 1), "evicting 1, and what is left,")
    engine.cache_evict(everything, 1)
    expect_equal(engine.memory().cached, 1, "what is cached when 1 page is protected")
    engine.cache_evict(everything, 0)
    driver.reply(subject.prompt(2), subject.greedy(max_tokens=1))
    _resume(subject, driver, seed, wanted, "a seed that was held through an eviction")
    engine.unpublish(subject.prompt(2), "")
    expect_equal(engine.space_match(subject.prompt(2), "", "lossless"), 0, "the match after unpublish")


@STATE.rule("StateHooks.space_trim")
def trimming(subject: Subject) -> None:
    """A sequence that is trimmed to a boundary gives the same reply, and it cannot be trimmed longer."""
    driver, prompt, wanted = _cached(subject)
    held = driver.engine.sequence_create(prompt[:-1], "", "lossless")
    with refused(Obstacle.OUT_OF_BOUNDARY, "trimming a sequence to more than its length"):
        driver.engine.space_trim(held.sequence, held.length + 1)
    driver.engine.space_trim(held.sequence, length := min(CHUNK, len(prompt) - 5, driver.info.tick_rows))
    expect_equal((seed := driver.engine.seed_adopt(held.sequence)).length, length, "the trimmed length")
    _resume(subject, driver, seed, wanted, "a trimmed sequence")


@STATE.rule("StateHooks.forward_stage")
def stages(subject: Subject) -> None:
    """The model's layers, run in two stages, give the token that a greedy lane draws."""
    driver, prompt, wanted = _cached(subject)
    hidden = driver.engine.forward_stage(prompt, 0, 1, None)
    if isinstance(hidden, int) or len(hidden) != len(prompt):
        raise Breach("the first stage does not give a row for each token")
    expect_equal(driver.engine.forward_stage(prompt, 1, None, hidden), wanted.tokens[0].token, "the last stage's token")
    driver.expect_idle("after the stages")
