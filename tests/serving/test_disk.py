"""The disk tier, under a real scheduler. A new Engine on the same folder stands for a restart."""

import random
import shutil
import stat
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from runtime_host.scheduler import Job, Scheduler
from runtime_host.serving.disk import DiskTier
from runtime_host.serving.shelf import Shelf
from runtime_host.spec import Generation, LoadError, Sampling, Strategy
from support.engines import Driver, collect, cpu_engine
from support.running import random_tokens
from support.tiny_models import edit_config, save_tiny_model

MODELS = {"recurrent": "qwen3_5_text", "ring": "gemma3_text", "paged": "llama"}
REPLY = Generation(6, Sampling(temperature=0.8), 3, alternatives=2)
PROMPT = random_tokens(400)
paged = pytest.mark.parametrize("folder", ["paged"], indirect=True)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), MODELS[request.param], dtype="bfloat16")


@pytest.fixture
def shelf(tmp_path):
    return tmp_path / "state"


@contextmanager
def serving(folder, shelf, cap=10**9, **options):
    """Yields a function from prompts to the first one's cached tokens and reply. Nothing is ever idle."""
    with closing(Driver(cpu_engine(folder, **options))) as engine, closing(DiskTier(engine, Shelf(shelf, cap))) as tier:
        scheduler = Scheduler(engine, None, tier)

        def ask(*prompts, generation=REPLY):
            emits, cached = {}, {}
            for index, prompt in enumerate(prompts):
                scheduler.submit(Job(index, prompt, generation))
            while scheduler.busy:
                updates = scheduler.step()
                collect(emits, (update.emit for update in updates))
                cached |= {update.emit.lane: update.cached_tokens for update in updates}
            return cached[0], emits[0].tokens

        yield ask
        tier.spare(0)
        assert engine.memory().held == 0 and not engine.engine._ended


def once(folder, shelf, prompt=PROMPT, generation=REPLY, **options):
    with serving(folder, shelf, **options) as ask:
        return ask(prompt, generation=generation)


def size(shelf):
    return sum(file.stat().st_size for file in shelf.iterdir())


def test_a_prefix_outlasts_a_restart_and_changes_no_bit(folder, shelf):
    (cold, expected), (cached, reply) = once(folder, shelf), once(folder, shelf)
    assert (cold, reply) == (0, expected)
    assert cached >= 384
    assert {stat.S_IMODE(file.stat().st_mode) for file in shelf.iterdir()} == {0o600}
    assert stat.S_IMODE(shelf.stat().st_mode) == 0o700

    longer = [*PROMPT, *(drawn.token for drawn in reply), 1, 2]
    assert once(folder, shelf, longer) == (405, once(folder, shelf.with_name("other"), longer)[1])


def test_a_prefix_outlasts_eviction_with_no_idle_time(folder, shelf):
    with serving(folder, shelf, kv_tokens=512) as ask:
        _, expected = ask(PROMPT, random_tokens(480, 1), random_tokens(480, 2))
        cached, reply = ask(PROMPT, PROMPT, PROMPT[:300])
    assert cached >= 384 and reply == expected


@paged
def test_a_growing_chat_writes_only_what_is_new(folder, shelf):
    once(folder, shelf)
    before = {file: file.stat().st_ino for file in shelf.iterdir()}
    once(folder, shelf, PROMPT + random_tokens(90, 1))
    after = {file: file.stat().st_ino for file in shelf.iterdir()}
    assert before.items() < after.items() and len(after) == len(before) + 1


DAMAGE = {
    "torn": lambda content, other: content[: len(content) // 2],
    "empty": lambda content, other: b"",
    "one bit": lambda content, other: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    "another model's": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_snapshot_is_discarded_and_made_again(folder, shelf, tmp_path, damage, caplog):
    _, expected = once(folder, shelf)
    shutil.copytree(folder, twin := tmp_path / "twin")
    edit_config(twin, rms_norm_eps=0.1)
    once(twin, tmp_path / "foreign")
    first, foreign = (max(each.iterdir(), key=lambda f: f.stat().st_mtime_ns) for each in (shelf, tmp_path / "foreign"))
    whole = first.read_bytes()
    first.write_bytes(DAMAGE[damage](whole, foreign.read_bytes()))

    assert once(folder, shelf) == (0, expected)
    assert "discarded" in caplog.text
    assert first.read_bytes() == whole


@paged
def test_nothing_crosses_models_settings_or_salts(folder, shelf, tmp_path):
    once(folder, shelf)
    assert once(save_tiny_model(tmp_path / "other", dtype="bfloat16", seed=1), shelf)[0] == 0
    assert once(folder, shelf, quantize="q8_0")[0] == once(folder, shelf, kv_cache="f16")[0] == 0
    assert once(folder, shelf, generation=replace(REPLY, namespace="salt"))[0] == 0
    assert once(shutil.copytree(folder, tmp_path / "moved"), shelf, kv_tokens=480)[0] == 384


@paged
def test_the_cap_holds_and_the_oldest_goes_first_from_its_end(folder, shelf):
    once(folder, shelf)
    cap = int(size(shelf) * 1.5)
    once(folder, shelf, other := random_tokens(400, 1), cap=cap)
    assert size(shelf) <= cap
    assert once(folder, shelf, other, cap=cap)[0] == 384
    assert once(folder, shelf, cap=cap)[0] == 128
    once(folder, shelf, cap=100)
    assert size(shelf) == 0


@pytest.mark.parametrize(("precision", "share", "error"), [("q8", 0.6, 0.03), ("q4", 0.35, 0.5)])
@paged
def test_rounded_snapshots_are_smaller_and_only_for_those_who_ask(folder, shelf, tmp_path, precision, share, error):
    rough = replace(REPLY, cache_precision=precision)
    _, expected = once(folder, tmp_path / "exact")
    once(folder, shelf, generation=rough)
    assert size(shelf) < (share + 0.05) * size(tmp_path / "exact")

    with serving(folder, shelf) as ask:
        cached, reply = ask(PROMPT, generation=rough)
        assert cached == 384 and 0 < abs(reply[0].alternatives[0][1] - expected[0].alternatives[0][1]) < error
        assert ask(PROMPT) == (0, expected)


@paged
def test_a_folder_that_goes_away_costs_only_the_cache(folder, shelf, caplog):
    _, expected = once(folder, shelf)
    with serving(folder, shelf) as ask:
        shutil.rmtree(shelf)
        assert ask(PROMPT) == (0, expected)
    assert once(folder, shelf) == (384, expected)


def test_a_folder_that_cannot_be_made_is_refused(shelf):
    shelf.touch()
    with pytest.raises(LoadError, match=r"Cannot use .* for --cache-disk"):
        Shelf(shelf, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_that_comes_and_goes_in_a_small_pool_gets_its_cold_replies(folder, shelf, seed, monkeypatch):
    monkeypatch.setattr("runtime_host.serving.disk.ARRIVAL_BYTES", 9000)  # So that moves span many ticks.
    monkeypatch.setattr("runtime_host.scheduler.moves.ARRIVAL_BYTES", 9000)
    rng, texts = random.Random(seed), [PROMPT, PROMPT[:170] + random_tokens(230, 1), random_tokens(400, 2)]
    engine = Driver(cpu_engine(folder, 1, kv_tokens=512, max_lanes=rng.choice([2, 5])))
    tier = DiskTier(engine, Shelf(shelf, rng.choice([200_000, 10**9])))
    scheduler = Scheduler(engine, engine.strategy_register(Strategy("self_draft")).slot, tier)
    jobs, emits = {}, {}
    for tick in range(20_000):
        if tick < 400 and rng.random() < 0.1:
            prompt = rng.choice(texts)[: rng.choice([3, 64, 129, 200, 400])]
            generation = replace(REPLY, max_tokens=rng.choice([1, 20, 110]))
            for twin in range(rng.choice([1, 1, 3])):
                jobs[3 * tick + twin] = Job(3 * tick + twin, prompt, generation, rng.random() < 0.1)
                scheduler.submit(jobs[3 * tick + twin])
        if tick < 400 and jobs and rng.random() < 0.03:
            scheduler.cancel(jobs.pop(rng.choice(list(jobs)[-8:])).id)
        if tier.behind and rng.random() < 0.3:
            tier.work(idle=True)
        if scheduler.busy:
            collect(emits, (update.emit for update in scheduler.step(rng.choice([1, 5]))))
    tier.close()
    assert not scheduler.busy and engine.memory().held == engine.engine._spaces.states == 0
    for job in jobs.values():
        assert emits[job.id] == engine.alone(job._replace(generation=replace(job.generation, namespace="cold")))
    engine.close()
