"""The Engine's side of the contract: what it refuses, and how seeds and the cache behave."""

import math

import pytest
from safetensors.numpy import load_file, save_file

from runtime_host.scheduler import Job
from runtime_host.spec import (
    SEED_LEASE_TICKS,
    Admit,
    Decode,
    Finish,
    Generation,
    LoadError,
    PlanRefused,
    Prefill,
    Refusal,
    Retire,
    Sampling,
    TickPlan,
)
from support.engines import Driver, cpu_engine
from support.tiny_models import save_tiny_model

GREEDY = Generation(40, Sampling(temperature=0), alternatives=1)
PROMPT = list(range(70))
DECODING, PREFILLING, FINISHED, NEW = 1, 2, 3, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine(folder):
    driver = Driver(cpu_engine(folder, kv_tokens=512, max_lanes=5))
    yield driver
    driver.close()


def admit(tokens=PROMPT, generation=GREEDY, **fields):
    return {"admits": [Admit(NEW, tokens, generation, **fields)]}


BAD_PLANS = [
    (Refusal.UNKNOWN_LANE, {"retires": [Retire(9)]}),
    (Refusal.UNKNOWN_LANE, {"prefills": [Prefill(9, 0, 1)]}),
    (Refusal.UNKNOWN_LANE, {"decodes": [Decode(DECODING), Decode(9)]}),
    (Refusal.UNKNOWN_LANE, {**admit(), "retires": [Retire(NEW)]}),
    (Refusal.DUPLICATE_LANE, {"decodes": [Decode(DECODING), Decode(DECODING)]}),
    (Refusal.DUPLICATE_LANE, {"admits": admit()["admits"] * 2}),
    (Refusal.ILLEGAL_COMBINATION, {"admits": [Admit(DECODING, PROMPT, GREEDY)]}),
    (Refusal.ILLEGAL_COMBINATION, {"retires": [Retire(DECODING)], "decodes": [Decode(DECODING)]}),
    (Refusal.ILLEGAL_COMBINATION, {"prefills": [Prefill(PREFILLING, 0, 5)]}),
    (Refusal.ILLEGAL_COMBINATION, {"decodes": [Decode(PREFILLING)]}),
    (Refusal.ILLEGAL_COMBINATION, {"decodes": [Decode(FINISHED)], "retires": []}),
    (Refusal.ILLEGAL_COMBINATION, {**admit(), "decodes": [Decode(NEW)]}),
    (Refusal.ILLEGAL_COMBINATION, admit(strategy=0)),
    (Refusal.ILLEGAL_COMBINATION, admit(generation=Generation(1, grammar=99))),
    (Refusal.BOUNDS, {"prefills": [Prefill(PREFILLING, 10, 61)]}),
    (Refusal.BOUNDS, {"prefills": [Prefill(PREFILLING, 10, 0)]}),
    (Refusal.BOUNDS, {"decodes": [Decode(DECODING, 0)]}),
    (Refusal.BOUNDS, admit([])),
    (Refusal.BOUNDS, admit([131])),
    (Refusal.BOUNDS, admit([-1])),
    (Refusal.BOUNDS, admit([1] * 473)),
    (Refusal.BOUNDS, admit(generated=40)),
    (Refusal.BOUNDS, admit(score_from=0)),
    (Refusal.BOUNDS, admit(generation=Generation(-1))),
    (Refusal.BOUNDS, admit(generation=Generation(1, alternatives=21))),
    (Refusal.BOUNDS, admit(generation=Generation(1, Sampling(logit_bias=((131, 1.0),))))),
    (Refusal.BOUNDS, admit(generation=Generation(1, Sampling(temperature=math.nan)))),
    (Refusal.BOUNDS, admit(generation=Generation(1, Sampling(top_p=1.5)))),
    (Refusal.BUDGET, {"admits": [Admit(lane, [1], GREEDY) for lane in range(10, 14)]}),
    (Refusal.BUDGET, {**admit([1] * 260), "prefills": [Prefill(NEW, 0, 256)]}),
    (Refusal.STALE_SEED, admit(seed=99)),
    (Refusal.NEEDS_REPLAN, admit([1] * 400)),
]


@pytest.mark.parametrize(("refusal", "lists"), BAD_PLANS)
def test_a_refused_plan_changes_nothing(engine, refusal, lists):
    expected = engine.alone(Job(DECODING, PROMPT, GREEDY)).tokens
    engine.run(
        admits=[
            Admit(DECODING, PROMPT, GREEDY),
            Admit(PREFILLING, PROMPT, GREEDY),
            Admit(FINISHED, [1], Generation(1)),
        ],
        prefills=[Prefill(DECODING, 0, 70), Prefill(PREFILLING, 0, 10), Prefill(FINISHED, 0, 1)],
    )
    memory = engine.memory()

    with pytest.raises(PlanRefused) as refused:  # The parts that are valid must not run either.
        engine.run(**{"retires": [Retire(FINISHED)], "decodes": [Decode(DECODING)], **lists})

    assert refused.value.cause == refusal
    assert engine.memory() == memory
    emits = engine.run(retires=[Retire(FINISHED)], prefills=[Prefill(PREFILLING, 10, 60)], decodes=[Decode(DECODING)])
    assert {emit.lane: emit.tokens for emit in emits} == {DECODING: expected[1:2], PREFILLING: expected[:1]}


def test_plan_numbers_must_rise(engine):
    engine.engine.tick(TickPlan(5))
    with pytest.raises(PlanRefused, match="plan 5 does not follow plan 5"):
        engine.engine.tick(TickPlan(5))


def test_a_plan_may_use_the_pages_that_it_retires(engine):
    engine.run(admits=[Admit(1, [1] * 400, GREEDY)])
    engine.run(retires=[Retire(1)], admits=[Admit(2, [2] * 400, GREEDY)])
    assert engine.memory().held == 13


@pytest.mark.parametrize("shared", [0, 1, 31, 32, 33, 64, 69, 70])
def test_the_cache_matches_to_the_token(engine, shared):
    engine.alone(Job(1, PROMPT, Generation(1)))
    tokens = [*PROMPT[:shared], 99, 98]
    expected = engine.alone(Job(1, tokens, Generation(5, alternatives=1, namespace="other")))

    assert engine.space_match(tokens, "", "lossless") == shared
    assert engine.space_match(PROMPT, "third", "lossless") == 0
    assert engine.schedule([Job(1, tokens, Generation(5, alternatives=1))]) == {1: expected}
    assert engine.plans[-6].prefills == [Prefill(1, shared, 2)]


def test_a_seed_is_used_once_and_only_for_its_own_prefix(engine):
    engine.alone(Job(1, PROMPT, GREEDY))
    seed = engine.seed_acquire(PROMPT[:40], "", "lossless")
    assert seed.length == 40
    for wrong in (admit([5, *PROMPT]), admit(PROMPT[:40]), admit(generation=Generation(1, namespace="other"))):
        with pytest.raises(PlanRefused) as refused:
            engine.run(admits=[wrong["admits"][0]._replace(seed=seed.handle)])
        assert refused.value.cause == Refusal.STALE_SEED
    with pytest.raises(PlanRefused, match="whose logits"):
        engine.run(**admit(seed=seed.handle, score_from=40))
    engine.run(**admit(seed=seed.handle))
    with pytest.raises(PlanRefused, match="lapsed or been used"):
        engine.run(admits=[Admit(7, PROMPT, GREEDY, seed.handle)])


def test_a_lease_pins_its_pages_until_it_lapses(engine):
    engine.alone(Job(1, PROMPT, Generation(1)))
    engine.seed_acquire(PROMPT[:64], "", "lossless")
    for _ in range(SEED_LEASE_TICKS):
        assert engine.memory().held == 2
        engine.run()
    assert engine.memory().held == 0
    assert engine.space_match(PROMPT, "", "lossless") == 70


def test_eviction_takes_the_least_recently_used_and_from_the_end(engine):
    first, second, third = ([token] * 200 for token in (1, 2, 3))
    for prompt in (first, second, first, third):
        engine.schedule([Job(1, prompt, Generation(1))])
    assert [engine.space_match(prompt, "", "lossless") for prompt in (first, second, third)] == [200, 64, 200]


def test_a_lane_retired_without_publishing_leaves_only_whole_pages(engine):
    engine.run(**admit(), prefills=[Prefill(NEW, 0, 70)])
    engine.run(retires=[Retire(NEW, publish=False)])
    assert engine.space_match(PROMPT, "", "lossless") == 64


def test_scoring_alone_draws_nothing(engine):
    emit = engine.alone(Job(1, PROMPT, Generation(0), score_prompt=True), chunk=33)
    assert ([score.token for score in emit.scores], emit.tokens, emit.finish) == (PROMPT[1:], [], Finish.LENGTH)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_lane_that_meets_a_nan_fails_alone_and_spoils_no_page(tmp_path, quantize):
    folder = save_tiny_model(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][130] = math.nan
    save_file(tensors, folder / "model.safetensors")
    engine = Driver(cpu_engine(folder, kv_tokens=128, quantize=quantize))
    good = Job(1, PROMPT[:5], Generation(9, Sampling(logit_bias=((130, -100.0),)), alternatives=1))
    expected = engine.alone(good)

    emits = engine.schedule([Job(0, [130] * 90, Generation(1)), good])
    assert (emits[0].finish, emits[0].tokens, emits[1]) == (Finish.ERROR, [], expected)
    assert "not a finite number" in emits[0].error
    assert engine.alone(good) == expected
    engine.close()


def test_a_small_pool_shortens_only_a_context_that_nobody_asked_for(folder):
    engine = cpu_engine(folder, kv_tokens=100)
    assert (engine.describe().context, engine.describe().pages) == (128, 4)
    engine.close()
    with pytest.raises(LoadError, match="--kv-tokens 100 cannot hold one request of --context 200"):
        cpu_engine(folder, kv_tokens=100, context=200)
    with pytest.raises(LoadError, match="free memory holds"):
        cpu_engine(folder, kv_tokens=10**13)
