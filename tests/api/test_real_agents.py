"""The steps of an agent's loop on a model that is large enough to take them, and whose template knows no tools."""

import json

import pytest
from huggingface_hub import try_to_load_from_cache

from support.formats import calling
from support.servers import serving
from support.text_models import user

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
pytestmark = pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str),
    reason=f"it takes 3.4 GB, so it runs only after `runtime-host pull {MODEL}`",
)


def object_of(**types):
    return {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}, "required": [*types]}


FUNCTIONS = [
    {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": object_of(city="string"),
    },
    {"name": "add", "description": "Add two numbers.", "parameters": object_of(a="integer", b="integer")},
]
QUESTION = user("What is the weather in Oslo?")
CALL, RESULT = calling(("get_weather", '{"city": "Oslo"}'))
LOOP = [*QUESTION, CALL, RESULT | {"content": "Snow, -7 C"}]


@pytest.fixture(scope="module")
def ask():
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    with serving(MODEL, "--backend", "cpu_amx", "--kv-tokens", 2048, "--context", 1024) as server:

        def message(messages, **fields):
            settings = {"model": MODEL, "tools": tools, "temperature": 0, "max_tokens": 40}
            return server.client.chat.completions.create(messages=messages, **settings, **fields).choices[0].message

        yield message


def test_it_calls_a_tool_and_then_answers_from_the_result(ask):
    [call] = ask(QUESTION).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    answer = ask(LOOP)
    assert not answer.tool_calls and "-7" in answer.content


@pytest.mark.parametrize(("said", "word"), [("Hello!", "Hello"), ("Who wrote Hamlet?", "Shakespeare")])
def test_small_talk_gets_an_answer_and_no_call(ask, said, word):
    answer = ask(user(said))
    assert not answer.tool_calls and word in answer.content


def test_it_answers_from_the_result_under_a_response_schema(ask):
    schema = {"name": "weather", "schema": object_of(city="string", degrees="integer")}
    answer = json.loads(ask(LOOP, response_format={"type": "json_schema", "json_schema": schema}).content)
    assert (answer["city"], answer["degrees"]) == ("Oslo", -7)


def test_a_final_assistant_turn_is_continued(ask):
    begun = [*user("Count from one to six in words."), {"role": "assistant", "content": "One, two, three,"}]
    assert ask(begun, tool_choice="none").content.startswith(" four")
