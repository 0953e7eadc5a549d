"""How the scheduler uses boundaries, forks and demotion."""

from dataclasses import replace

import pytest

from runtime_host.scheduler import Job, Scheduler
from runtime_host.spec import Generation, Sampling
from support.engines import Driver, cpu_engine, finish
from support.running import random_tokens
from support.tiny_models import save_tiny_model

MODELS = {"recurrent": "qwen3_5_text", "ring": "gemma3_text", "paged": "llama"}
REPLY = Generation(6, Sampling(temperature=0.8), 3, alternatives=2)
TEXT = random_tokens(2600)
hybrids = pytest.mark.parametrize("folder", ["recurrent", "ring"], indirect=True)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder, MODELS[request.param], dtype="bfloat16", max_position_embeddings=4096)


@pytest.fixture
def start(folder):
    engines = []
    yield lambda **options: engines.append(Driver(cpu_engine(folder, **options))) or engines[-1]
    for engine in engines:
        assert engine.memory().held == 0
        engine.close()


def computed(engine, *jobs):
    """How many prompt rows some jobs take together. Their replies must be those of a cold run."""
    before = len(engine.plans)
    emits = engine.schedule(jobs)
    rows = sum(prefill.rows for plan in engine.plans[before:] for prefill in plan.prefills)
    for job in jobs:
        assert emits[job.id] == engine.alone(job._replace(generation=replace(job.generation, namespace="cold")))
    return rows


@pytest.mark.parametrize("length", [1, 31, 32, 33, 300])
def test_a_repeated_prompt_runs_only_its_last_token(start, length):
    engine, job = start(), Job(0, TEXT[:length], REPLY)
    assert [computed(engine, job), computed(engine, job)] == [length, 1]


def test_a_prompt_that_goes_on_from_a_reply_runs_only_what_is_new(start):
    engine = start()
    reply = [drawn.token for drawn in engine.schedule([Job(0, TEXT[:100], REPLY)])[0].tokens]
    assert computed(engine, Job(0, [*TEXT[:100], *reply, 1, 2], REPLY)) == 3


@hybrids
def test_a_changed_tail_resumes_at_the_last_boundary_before_it(start):
    engine = start()
    computed(engine, Job(0, TEXT[:300], REPLY, boundaries=[90, 120, 200, 297]))
    resumed = [engine.space_match([*TEXT[:at], 111], "", "lossless") for at in (89, 150, 296, 299)]
    assert resumed == [0, 90, 200, 297]


@hybrids
def test_prompts_that_branch_leave_a_boundary_for_the_next(start):
    engine = start()
    rows = [computed(engine, Job(0, [*TEXT[:2500], *[token] * 10], REPLY)) for token in (101, 102, 103)]
    assert rows == [2510, 2510 - 2048, 10]


def test_concurrent_requests_compute_their_shared_prefix_once(start):
    jobs = [Job(index, [*TEXT[:640], 100 + index, 1, 2], REPLY) for index in range(6)]
    assert computed(start(), *jobs) == 640 + 6 * 3


@pytest.mark.parametrize("length", [9, 300])
def test_choices_fork_from_the_first(start, monkeypatch, length):
    engine, forks = start(), []
    monkeypatch.setattr(engine, "seed_adopt", lambda s, hook=engine.seed_adopt: forks.append(s) or hook(s), False)
    jobs = [Job(choice, TEXT[:length], replace(REPLY, choice=choice)) for choice in range(8)]
    assert (computed(engine, *jobs), len(forks)) == (length + 7, 7)


def test_a_preempted_request_is_not_computed_again(start):
    engine = start(kv_tokens=640)
    jobs = [Job(index, random_tokens(100, index), replace(REPLY, max_tokens=400)) for index in range(3)]
    rows = computed(engine, *jobs)
    resumes = sum(admit.generated > 0 for plan in engine.plans for admit in plan.admits)
    assert resumes and rows == 300 + resumes


def test_cancelling_a_demoted_request_frees_it(start):
    engine = start(kv_tokens=256)
    scheduler = Scheduler(engine)
    for index in range(2):
        scheduler.submit(Job(index, random_tokens(60, index), replace(REPLY, max_tokens=190)))
    while not engine.engine._sequences:
        scheduler.step()
    scheduler.cancel(1)
    assert not engine.engine._sequences
    assert len(finish(scheduler)) == 1


def test_state_that_was_rounded_reaches_only_requests_that_accept_it(start):
    engine, rough = start(kv_tokens=256), replace(REPLY, max_tokens=150, cache_precision="q4")
    emits = engine.schedule([Job(index, random_tokens(90, index), rough) for index in range(2)])
    tokens = [*random_tokens(90, 1), *(drawn.token for drawn in emits[1].tokens)]
    assert len(tokens) == 240
    assert [engine.space_match(tokens, "", precision) > 200 for precision in ("lossless", "q8", "q4")] == [0, 0, 1]
    computed(engine, Job(0, tokens, REPLY))


@pytest.mark.parametrize("folder", ["ring"], indirect=True)
def test_a_ring_keeps_only_its_window(start):
    engine = start(max_lanes=1)
    (ring,) = engine.engine._spaces.tails
    assert ring.size * 32 < 2000
    assert computed(engine, Job(0, TEXT, replace(REPLY, max_tokens=100))) == len(TEXT)
