"""The same request gives the same tokens and the same logprob bits, however it is run."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, Generation, Sampling, Strategy
from support.engines import END, GRAMMARS, Driver, compile_grammars, cpu_engine
from support.tiny_models import save_tiny_model

CONTEXT = 640
SETUPS = {
    "bf16": ("llama", "bfloat16", None, {}),
    "q8_0": ("qwen3", "bfloat16", "q8_0", {}),
    "q4_0": ("qwen2", "bfloat16", "q4_0", {}),
    "f16-window": ("mistral", "float16", None, {"sliding_window": 70}),
    "recurrent": ("qwen3_5_text", "bfloat16", None, {}),
    "ring": ("gemma4_text", "bfloat16", None, {"sliding_window": 50}),
    "q8_0-kv": ("llama", "bfloat16", None, {"head_dim": 32}),
    "turboquant_q4-kv": ("mistral", "bfloat16", None, {"head_dim": 64, "sliding_window": 70}),
    "f32": ("llama", "float32", None, {"head_dim": 24, "num_attention_heads": 6, "hidden_size": 72}),
}
NAMESPACES = map(str, count())
HANDLES = list(range(1, len(GRAMMARS) + 1))

samplings = st.just(Sampling(temperature=0)) | st.builds(
    Sampling,
    logit_bias=st.sampled_from([(), ((3, 4.0), (7, -100.0))]),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.3]),
    frequency_penalty=st.sampled_from([0.0, 0.4]),
    temperature=st.sampled_from([0.0, 0.3, 1.0]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1.0, 0.9]),
    min_p=st.sampled_from([0.0, 0.05]),
)


@st.composite
def workloads(draw):
    """Jobs whose prompts share prefixes of any length, and cross the edges of pages and spans."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    trunk, jobs = rng.integers(0, 12, 560).tolist(), []
    for index in range(draw(st.integers(2, 6))):
        shared = draw(st.sampled_from([0, 31, 32, 33, 255, 256, 512]) | st.integers(0, 540))
        prompt = trunk[:shared] + rng.integers(0, 131, draw(st.integers(int(not shared), 40))).tolist()
        generation = Generation(
            draw(st.integers(1, 60)), draw(samplings), draw(st.integers(0, 2**64 - 1)), 0, frozenset({END}), 3
        )
        generation = replace(generation, grammar=draw(st.none() | st.sampled_from(HANDLES)))
        jobs.append(Job(index, prompt, generation, score_prompt=draw(st.integers(0, 4)) == 0))
    return jobs


@pytest.fixture(scope="module", params=SETUPS)
def engines(request, tmp_path_factory):
    """One model on a plain Engine, a roomy one with drafts, and one so small that it preempts."""
    architecture, dtype, quantize, config = SETUPS[request.param]
    kv_cache = request.param.removesuffix("-kv") if request.param.endswith("-kv") else None
    config = config | {"max_position_embeddings": CONTEXT}
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), architecture, dtype=dtype, **config)
    plain, roomy, tight = opened = [
        Driver(cpu_engine(folder, threads, quantize=quantize, kv_cache=kv_cache, **options))
        for threads, options in ((1, {}), (3, {"kv_tokens": 8192}), (2, {"kv_tokens": CONTEXT}))
    ]
    assert all(compile_grammars(engine) == HANDLES for engine in opened)
    strategies = [Strategy("prompt_lookup")]
    strategies += [Strategy("draft_model", Artifact(folder))] * (request.param != "recurrent")
    strategies += [Strategy("self_draft")] * (quantize != "q4_0")
    slots = [roomy.strategy_register(strategy).slot for strategy in strategies]
    tight.strategy_register(Strategy("prompt_lookup"))
    yield plain, roomy, tight, slots
    for engine in opened:
        engine.close()


def cold(jobs):
    namespace = next(NAMESPACES)
    return [job._replace(generation=replace(job.generation, namespace=namespace)) for job in jobs]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(workloads(), st.integers(1, 256), st.integers(1, 9))
def test_a_reply_does_not_depend_on_how_it_is_run(engines, jobs, chunk, steps):
    plain, roomy, tight, slots = engines
    expected = {job.id: plain.alone(job) for job in cold(jobs)}
    assert all(drawn.logprob is not None for emit in expected.values() for drawn in emit.tokens)

    assert {job.id: roomy.alone(job, chunk) for job in cold(jobs)} == expected, "chunks and threads"
    batch = cold(jobs)
    assert roomy.schedule(batch, steps=steps) == expected, "batched"
    assert roomy.schedule(batch) == expected, "cached"
    for slot in slots:
        assert roomy.schedule(cold(jobs), slot, steps) == expected, f"drafted with strategy {slot}"
    assert tight.schedule(cold(jobs), 0, steps) == expected, "short of pages"
    assert roomy.memory().held == tight.memory().held == 0


@pytest.mark.parametrize("temperature", [0.0, 0.9])
@pytest.mark.parametrize("grammar", [None, HANDLES[0]])
def test_a_preempted_reply_resumes_unchanged(engines, temperature, grammar):
    plain, _, tight, _ = engines
    generation = Generation(
        300, Sampling(temperature=temperature, presence_penalty=0.5), 11, alternatives=2, grammar=grammar
    )
    jobs = cold([Job(index, list(range(index, index + 100)), generation) for index in range(4)])
    before = len(tight.plans)

    assert tight.schedule(jobs) == {job.id: plain.alone(job) for job in jobs}
    assert any(admit.generated for plan in tight.plans[before:] for admit in plan.admits), "nothing was preempted"
    assert tight.memory().held == 0
