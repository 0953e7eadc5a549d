from itertools import count

import pytest

from runtime_host.scheduler import Job, Scheduler
from runtime_host.scheduler.priority import LEVELS
from runtime_host.spec import Finish, Generation
from support.engines import Driver, collect, cpu_engine, finish
from support.running import random_tokens

BACKGROUND, NORMAL, INTERACTIVE = LEVELS.values()


@pytest.fixture
def start(folder):
    """Opens a Scheduler, whose clock goes on a second with each tick of its Engine."""
    engines = []

    def opened(**options):
        engines.append(engine := Driver(cpu_engine(folder, **options)))
        return Scheduler(engine, clock=lambda: 1000 * len(engine.plans)), engine

    yield opened
    for engine in engines:
        engine.close()


def job(number, priority, prompt=20, reply=20):
    return Job(number, random_tokens(prompt, number), Generation(reply, choice=number), priority=priority)


def speakers(scheduler, emits):
    updates = scheduler.step()
    collect(emits, (update.emit for update in updates))
    return {update.emit.lane for update in updates}


def test_lanes_go_by_priority_and_then_by_arrival(start):
    scheduler, _ = start(max_lanes=1)
    for number, priority in enumerate([BACKGROUND, NORMAL, INTERACTIVE, NORMAL, INTERACTIVE]):
        scheduler.submit(job(number, priority, reply=1))
    assert list(finish(scheduler)) == [2, 4, 1, 3, 0]


@pytest.mark.parametrize("options", [{"max_lanes": 2}, {"kv_tokens": 512}], ids=["for a lane", "for pages"])
def test_an_interactive_request_preempts_background_work_whose_reply_stays_the_same(start, options):
    (scheduler, engine), emits = start(**options), {}
    jobs = [job(0, BACKGROUND, 200, 40), job(1, BACKGROUND, 200, 40), job(2, INTERACTIVE, 200, 5)]
    scheduler.submit(jobs[0])
    scheduler.submit(jobs[1])
    while len(speakers(scheduler, emits)) < 2:
        pass
    scheduler.submit(jobs[2])
    assert 2 in speakers(scheduler, emits) | speakers(scheduler, emits)
    assert scheduler.news.preempted == 1
    finish(scheduler, emits=emits)
    assert [emits[each.id].tokens for each in jobs] == [engine.alone(each).tokens for each in jobs]


def test_a_background_prompt_yields_its_rows_to_an_interactive_reply(start):
    scheduler, engine = start()
    scheduler.submit(job(0, INTERACTIVE, reply=5))
    scheduler.step()
    scheduler.submit(job(1, BACKGROUND, 1000, 1))
    finish(scheduler)
    rows = [plan.prefills[0].rows for plan in engine.plans[1:] if plan.prefills]
    assert rows[:5] == [32] * 4 + [256]


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_background_request_ends_under_endless_interactive_load(start, lanes):
    (scheduler, engine), emits, numbers = start(max_lanes=lanes), {}, count(1)
    scheduler.submit(job(0, BACKGROUND))
    while not (0 in emits and emits[0].finish):
        while scheduler.waiting < 2 * lanes + 1:
            scheduler.submit(job(next(numbers), INTERACTIVE, reply=3))
        speakers(scheduler, emits)
        assert len(engine.plans) < INTERACTIVE - BACKGROUND + 100
    assert len(engine.plans) > INTERACTIVE - BACKGROUND


def test_an_old_backlog_does_not_shut_out_a_new_interactive_request(start):
    (scheduler, engine), emits = start(max_lanes=4), {}
    for number in range(60):
        scheduler.submit(job(number, BACKGROUND, reply=40))
    while len(engine.plans) < 2 * (INTERACTIVE - BACKGROUND):
        speakers(scheduler, emits)
    scheduler.submit(job(99, INTERACTIVE))
    assert 99 in speakers(scheduler, emits) | speakers(scheduler, emits)


def test_64_requests_against_kv_for_4_all_finish_as_they_would_alone(start):
    scheduler, engine = start(kv_tokens=4 * 128)
    jobs = [job(number, [*LEVELS.values()][number % 3], 40 + number % 7, 80) for number in range(64)]
    for each in jobs:
        scheduler.submit(each)
    emits = finish(scheduler, steps=4)
    assert scheduler.news.preempted and engine.memory().held == 0
    assert [(len(emit.tokens), emit.finish) for emit in emits.values()] == [(80, Finish.LENGTH)] * 64
    assert [emits[each.id].tokens for each in jobs[::8]] == [engine.alone(each).tokens for each in jobs[::8]]
