"""min_tokens, token filters, the penalty window and thinking budgets, on real kernels."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from runtime_host.executor import open_engine
from runtime_host.executor.masks import ThinkingTracker
from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Generation, Options, PlanRefused, Sampling, Strategy, ThinkingBudget
from support.engines import END, Driver, compile_grammars, cpu_engine
from support.overlapping import LazyDevice
from support.tiny_models import save_tiny_model

PROMPT = list(range(20))
CLOSE = 129
BUDGET = ThinkingBudget(7, (CLOSE, 3, 4), "", ("$",), ((CLOSE, "$"),))
WARM = Sampling(((CLOSE, -100.0),), temperature=0.7)
RULES = [
    {"min_tokens": 25, "stop_tokens": frozenset(range(0, 131, 3))},
    {"allowed_tokens": (1, 2, 3), "banned_sequences": ((1, 1), (2, 3, 1), (3, 3))},
    {"thinking_budget": BUDGET},
    {"thinking_budget": BUDGET, "min_tokens": 12, "grammar": 1},
    {"penalty_window": 5, "sampling": Sampling(repetition_penalty=1.5, presence_penalty=1, temperature=0)},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), dtype="float32", max_position_embeddings=128)


def opened(engine):
    driver = Driver(engine)
    compile_grammars(driver, [f"start: /[ -~]*/ <[{CLOSE}]> /[0-9]{{2,9}}/"])
    driver.strategy_register(Strategy("prompt_lookup"))
    return closing(driver)


@pytest.fixture(scope="module")
def engine(folder):
    with opened(cpu_engine(folder, 1, kv_tokens=2048)) as driver:
        yield driver


def tokens(emit):
    return [drawn.token for drawn in emit.tokens]


def test_min_tokens_and_banned_sequences_match_transformers(engine, folder):
    greedy = Generation(24, Sampling(temperature=0))
    free = tokens(engine.alone(Job(0, PROMPT, greedy)))
    model = AutoModelForCausalLM.from_pretrained(folder)
    banned = [free[2:4], free[6:7]]
    for ours, theirs in (
        ({"min_tokens": 9, "stop_tokens": frozenset(free[:3])}, {"min_new_tokens": 9, "eos_token_id": free[:3]}),
        ({"banned_sequences": tuple(map(tuple, banned))}, {"bad_words_ids": banned, "eos_token_id": None}),
    ):
        expected = model.generate(
            torch.tensor([PROMPT]), do_sample=False, max_new_tokens=24, pad_token_id=END, **theirs
        )
        assert tokens(engine.alone(Job(0, PROMPT, replace(greedy, **ours)))) == expected[0, 20:].tolist() != free


def test_a_spent_budget_closes_the_thought_and_leaves_the_rest_to_the_model(engine):
    plain = Generation(20, WARM, 5, alternatives=0)
    free = engine.alone(Job(0, PROMPT, plain)).tokens
    capped = engine.alone(Job(0, PROMPT, replace(plain, thinking_budget=BUDGET)))
    assert capped.tokens[:7] == free[:7]
    assert tokens(capped)[7:10] == [CLOSE, 3, 4]
    rest = engine.alone(Job(0, PROMPT + tokens(capped)[:10], replace(plain, max_tokens=10), score_prompt=True))
    assert rest.scores[-10:] + rest.tokens == capped.tokens


@pytest.mark.parametrize(
    ("reply", "forced"),
    [
        ("<t> a a", 9),
        ("_ < t> a a", 9),
        ("<t> a", None),
        ("a <t> a a", None),
        ("<t> a< /t>_ a a", None),
        ("<t> < a", 9),
        ("<t> a a </", 8),
        ("<t> a a </ t>", None),
    ],
)
def test_markers_are_found_however_they_are_split_into_tokens(reply, forced):
    ids = {"<t>": 1, "_": 2, "<": 3, "a<": 4, "/t>_": 5, "t>": 8, "</": 9}
    pieces = tuple((token, text.replace("_", " ")) for text, token in ids.items())
    tracker = ThinkingTracker(ThinkingBudget(2, (9, 8), "<t>", ("</t>",), pieces))
    assert tracker.forced_after([ids.get(text, 0) for text in reply.split()]) == forced


def test_replies_are_the_same_batched_drafted_preempted_overlapped_and_resumed(engine, folder):
    base = Generation(40, WARM, 3, stop_tokens=frozenset({END}), alternatives=1)
    jobs = [Job(n, [n, *PROMPT * 2], replace(base, **rules)) for n, rules in enumerate(RULES)]
    expected = {job.id: engine.alone(job) for job in jobs}
    assert len(expected[0].tokens) > 25
    assert tokens(expected[2])[7] == tokens(expected[3])[7] == CLOSE
    assert engine.schedule(jobs, 0, steps=4) == expected
    for other in (cpu_engine(folder, 1, kv_tokens=128), open_engine(LazyDevice(), Artifact(folder), Options())):
        with opened(other) as driver:
            assert driver.schedule(jobs, steps=12) == expected
            assert {job.id: driver.schedule([job], steps=12)[job.id] for job in jobs} == expected
    for cut in range(5, 11):
        resumed = engine.schedule([job._replace(reply=tokens(expected[job.id])[:cut]) for job in jobs], 0)
        assert all(resumed[id].tokens == emit.tokens[cut:] for id, emit in expected.items())


@pytest.mark.parametrize(
    "fields", [{"allowed_tokens": ()}, {"banned_sequences": ((),)}, {"allowed_tokens": (131,)}, {"penalty_window": 0}]
)
def test_a_plan_with_a_bad_rule_is_refused(engine, fields):
    with pytest.raises(PlanRefused):
        engine.alone(Job(0, PROMPT, Generation(2, **fields)))
