"""A .litertlm file behind the server, through the official clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from openai import BadRequestError

from support.litert_files import TINY
from support.servers import serving
from support.text_models import user

COUNTING = "one, two, three, four, five, six, seven, eight, nine, ten."
NOISE = "Xq7$ k2/Lm!" * 30
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def server():
    with serving(TINY, "--threads", 1) as running:
        yield running


@pytest.fixture
def chat(server):
    def ask(question, system=None, stream=False, **settings):
        messages = [{"role": "system", "content": system}] * bool(system) + user(question)
        body = {"temperature": 0} | settings
        return server.client.chat.completions.create(model=str(TINY), messages=messages, stream=stream, extra_body=body)

    return ask


def text(reply):
    return reply.choices[0].message.content


def test_a_chat_ends_at_the_end_token_and_counts_its_tokens(server, chat):
    reply = chat("Hi")
    spelt = server.call("/tokenize", {"model": str(TINY), "prompt": "Hello there."})[1]["tokens"]
    assert (text(reply), reply.choices[0].finish_reason) == ("Hello there.", "stop")
    assert reply.usage.completion_tokens == len(spelt)  # These have a start token, and the reply has an end token.


def test_a_stream_keeps_characters_whole(chat):
    pieces = [chunk.choices[0].delta.content for chunk in chat("Japan", stream=True)]
    assert "".join(filter(None, pieces)) == "こんにちは 😀!"


def test_a_limit_keeps_the_text_that_the_library_holds_back(chat):
    """A comma might begin one of the file's runs of stop tokens."""
    reply = chat("Count", max_tokens=4)
    assert (text(reply), reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("one,", "length", 4)


def test_the_other_protocols_answer(server):
    model, client = str(TINY), anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="unused")
    assert client.messages.create(model=model, max_tokens=99, messages=user("Hi")).content[0].text == "Hello there."
    assert server.client.responses.create(model=model, input="Count", temperature=0).output_text == COUNTING
    prompt = "<|start|>user\nCount<|end|>\n<|start|>assistant\n"
    completion = server.client.completions.create(model=model, prompt=prompt, temperature=0, stop=" three")
    assert completion.choices[0].text == "one, two,"


def test_a_call_is_parsed(tmp_path):
    """The template names the format that the tiny model has learnt. The taught prompt would not fit its context."""
    (template := tmp_path / "tools.jinja").write_text(
        "{{ bos_token }}<|start|>system\nWrite <tool_call>, a name and arguments, </tool_call>: {{ tools }}<|end|>\n"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "<|start|>assistant{{ '\\n' }}"
    )
    with serving(TINY, "--threads", 1, "--chat-template", template) as server:
        request = {"model": str(TINY), "messages": user("Weather"), "tools": TOOLS, "temperature": 0}
        [call] = server.client.chat.completions.create(**request).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


def test_a_seed_repeats_a_reply_and_choices_differ(chat):
    def picks(**settings):
        return [choice.message.content for choice in chat("Pick", **{"temperature": 1, "n": 8} | settings).choices]

    assert picks(seed=1) == picks(seed=1) != picks(seed=2)
    assert len(set(picks(seed=1))) > 1
    assert set(picks(top_k=1)) == set(picks(top_p=0)) == {text(chat("Pick"))}


def test_greedy_requests_share_a_prefix_within_their_salt(chat):
    def cached(question, **settings):
        reply = chat(question, NOISE, **settings)
        assert text(reply) == {"Hi": "Hello there.", "Count": COUNTING}[question]
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("Hi"), cached("Count"), cached("Hi")] == [0, 256, 256]
    assert [cached("Hi", cache_salt="other"), cached("Hi", temperature=0.1), cached("Hi", temperature=0.1)] == [0, 0, 0]


def test_ignore_eos_and_penalties_reach_the_library(chat):
    reply = chat("Hi", ignore_eos=True, max_tokens=40)
    assert text(reply).startswith("Hello there.") and reply.usage.completion_tokens == 40
    assert text(chat("Count", frequency_penalty=2, max_tokens=60)) != COUNTING


@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": True},
        {"logit_bias": {"5": 1}},
        {"min_p": 0.1},
        {"repetition_penalty": 1.1},
        {"tools": TOOLS, "tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
        {"question": "a\0b"},
        {"question": "<|end|>", "ignore_eos": True},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_what_the_library_lacks_is_refused_with_the_reason(chat, settings):
    with pytest.raises(BadRequestError, match="LiteRT-LM"):
        chat(**{"question": "Hi"} | settings)


def test_token_ids_that_spell_no_text_are_refused(server):
    half = server.call("/tokenize", {"model": str(TINY), "prompt": "😀"})[1]["tokens"][:3]
    with pytest.raises(BadRequestError, match="takes only text"):
        server.client.completions.create(model=str(TINY), prompt=half)


def test_requests_queue_and_a_dropped_stream_frees_the_lane(chat):
    with chat("Hi", stream=True, ignore_eos=True, max_tokens=900) as stream:
        next(stream)
    with ThreadPoolExecutor(4) as pool:
        assert [*map(text, pool.map(chat, ["Hi", "Count"] * 4))] == ["Hello there.", COUNTING] * 4


def test_a_reply_may_fill_the_context(chat):
    reply = chat("Hi", NOISE * 2, ignore_eos=True)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1020)
