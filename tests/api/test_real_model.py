"""The whole path, on a published model and the default CPU backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime_host.spec import PAGE_TOKENS
from support.servers import serving
from support.text_models import user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [f"Tell me about {topic}." for topic in ("tides", "bread", "Rome", "owls", "jazz", "rust", "chess", "tea")]


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, "--backend", "cpu_amx", "--kv-tokens", 1024, "--context", 1024) as server:
        yield server.client


def chat(client, question, salt="", **options):
    options = {"max_tokens": 24, "logprobs": True} | options
    return client.chat.completions.create(
        model=MODEL, messages=user(question), extra_body={"cache_salt": salt}, **options
    )


def together(job, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(job, items))


def test_it_answers_a_question_and_stops(client):
    [choice] = chat(client, "What is the capital of France?", temperature=0, max_tokens=None).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    chunks = chat(client, "What is the capital of France?", temperature=0, max_tokens=None, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content


def test_prompt_logprobs_survive_a_cache_hit(client):
    request = {"model": MODEL, "prompt": [[11, 12, 13, 14]], "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 1}
    cold, warm = (client.completions.create(**request).choices[0].logprobs for _ in range(2))
    assert cold == warm
    assert [value is None for value in cold.token_logprobs] == [True, False, False, False, False]


@pytest.mark.parametrize("length", [1, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1])
def test_a_repeated_prompt_is_cached_and_answered_alike(client, length):
    request = {"model": MODEL, "prompt": list(range(500, 500 + length)), "temperature": 0, "logprobs": 1}
    cold, warm = (
        client.completions.create(**request, max_tokens=4, extra_body={"cache_salt": str(length)}) for _ in range(2)
    )
    assert cold.choices == warm.choices
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert (length - 1) // PAGE_TOKENS * PAGE_TOKENS <= warm.usage.prompt_tokens_details.cached_tokens < length


def test_greedy_replies_are_the_same_cold_warm_and_batched(client):
    def ask(question, salt="alone"):
        return chat(client, question, salt, temperature=0).choices

    cold = list(map(ask, QUESTIONS))
    assert list(map(ask, QUESTIONS)) == cold
    assert together(lambda question: ask(question, "batched"), QUESTIONS) == cold


def test_a_seed_fixes_a_reply_whatever_else_runs(client):
    def ask(seed, n=1):
        return chat(client, QUESTIONS[0], temperature=1, seed=seed, n=n).choices

    five, zero, six, *unseeded = together(ask, [5, 0, 6, None, None])
    assert (ask(5), ask(0)) == (five, zero)
    first, *others = ask(5, n=3)
    assert [first] == five
    replies = [*five, *zero, *six, *unseeded[0], *unseeded[1], *others]
    assert len({choice.message.content for choice in replies}) == len(replies)


def test_requests_that_overfill_the_pool_together_all_finish_unchanged(client):
    def ask(start):
        prompt = list(range(start, start + 200))
        body = {"ignore_eos": True}
        return client.completions.create(model=MODEL, prompt=prompt, max_tokens=400, seed=3, extra_body=body)

    replies = together(ask, [1000, 2000, 3000, 4000])
    assert [reply.usage.completion_tokens for reply in replies] == [400] * 4
    assert ask(4000).choices == replies[-1].choices
