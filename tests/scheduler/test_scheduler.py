import pytest

from runtime_host.scheduler import Job, Scheduler
from runtime_host.spec import Finish, Generation
from support.engines import Driver, collect, cpu_engine, finish
from support.running import random_tokens


@pytest.fixture
def start(folder):
    """Opens an Engine and submits (prompt, max_tokens) pairs."""
    engines = []

    def opened(*jobs, **options):
        engines.append(Driver(cpu_engine(folder, **options)))
        scheduler = Scheduler(engines[-1])
        for index, (prompt, max_tokens) in enumerate(jobs):
            scheduler.submit(Job(index, prompt, Generation(max_tokens, choice=index)))
        return scheduler, engines[-1]

    yield opened
    for engine in engines:
        engine.close()


def prefilled(engine):
    return sum(prefill.rows for plan in engine.plans for prefill in plan.prefills)


def test_requests_that_each_fit_all_finish_in_a_pool_that_cannot_hold_them_together(start):
    scheduler, engine = start(*((random_tokens(200, seed), 400) for seed in range(4)), kv_tokens=1024)
    emits = finish(scheduler, steps=4)
    assert [(len(emit.tokens), emit.finish) for emit in emits.values()] == [(400, Finish.LENGTH)] * 4
    assert engine.memory().held == 0


def test_a_request_may_fill_the_whole_pool_cold_or_cached(start):
    scheduler, engine = start(*[(random_tokens(250), 6)] * 3, kv_tokens=256)
    assert [len(emit.tokens) for emit in finish(scheduler).values()] == [6, 6, 6]
    assert prefilled(engine) == 252


def test_concurrent_requests_compute_their_shared_prefix_once(start):
    shared = random_tokens(1024)
    scheduler, engine = start(*(([*shared, 100 + index, 1, 2], 3) for index in range(8)))
    assert len(finish(scheduler)) == 8
    assert prefilled(engine) == 1024 + 8 * 3


def test_prefill_is_mixed_with_decode(start):
    scheduler, engine = start(([1], 50), (random_tokens(2000), 1))
    finish(scheduler)
    assert all(plan.decodes for plan in engine.plans[1:] if plan.prefills)


def test_a_short_request_is_answered_in_the_tick_after_it_arrives(start):
    scheduler, _ = start(*((random_tokens(1500, seed), 8) for seed in range(6)))
    scheduler.step()
    scheduler.submit(Job(9, [101] * 40, Generation(4)))
    assert [update.emit.lane for update in scheduler.step()] == [9]


def test_short_requests_cannot_starve_a_long_one(start):
    scheduler, _ = start((random_tokens(1280), 1), max_lanes=8)
    emits = {}
    for tick in range(20):  # Each tick brings more than it can serve.
        for job in range(10 + 3 * tick, 13 + 3 * tick):
            scheduler.submit(Job(job, random_tokens(100, job), Generation(1)))
        collect(emits, (update.emit for update in scheduler.step()))
    assert 0 in emits


@pytest.mark.parametrize("ticks", [0, 1, 5], ids=["queued", "in prefill", "in decode"])
def test_cancelling_frees_the_lane_at_once_and_keeps_its_work(start, ticks):
    prompt = random_tokens(600)
    scheduler, engine = start((prompt, 100))
    for _ in range(ticks):
        scheduler.step()
    scheduler.cancel(0)
    scheduler.cancel(0)
    assert (scheduler.busy, engine.memory().held) == (False, 0)
    assert engine.space_match(prompt, "", "lossless") == min(256 * ticks, 600)


def test_lanes_are_given_in_order_of_arrival(start):
    scheduler, _ = start(*(([index], 3) for index in range(5)), max_lanes=2)
    assert list(finish(scheduler)) == [0, 1, 2, 3, 4]


def test_a_job_that_waits_for_a_shared_prefix_keeps_its_place(start):
    shared = random_tokens(600)
    scheduler, _ = start((shared, 30), (shared, 30), ([1], 1), max_lanes=2)
    assert list(finish(scheduler)) == [0, 1, 2]


@pytest.mark.parametrize(("jobs", "options"), [(8, {}), (2, {"kv_tokens": 3200})], ids=["for a prefix", "for pages"])
def test_waiting_does_not_search_the_cache_every_tick(start, monkeypatch, jobs, options):
    scheduler, engine = start(*[(random_tokens(3000), 190)] * jobs, **options)
    pool, searches = engine.engine._pool, []
    monkeypatch.setattr(pool, "match", lambda *asked, match=pool.match: searches.append(1) or match(*asked))
    finish(scheduler)
    assert len(searches) <= 4 * jobs
