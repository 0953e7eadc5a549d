"""The official clients' helpers, on a published model and the default CPU backend."""

from typing import Literal

import pytest
from pydantic import BaseModel

from runtime_host.spec import PAGE_TOKENS
from support.agents import MESSAGES, RESPONSES, WEATHER, anthropic_client, named_events
from support.openapi import needs_specification, problems
from support.servers import serving
from support.text_models import user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}
CITIES = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITIES |= {"additionalProperties": False}


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    large: bool


@pytest.fixture(scope="module")
def real():
    with serving(MODEL, "--backend", "cpu_amx", "--kv-tokens", 2048, "--context", 2048) as running:
        yield running


def test_the_stream_helpers_give_the_same_text(real):
    with real.client.responses.stream(**GREEDY, input=QUESTION) as stream:
        text = stream.get_final_response().output_text
    assert "Paris" in text
    with anthropic_client(real).messages.stream(**GREEDY, messages=user(QUESTION), max_tokens=200) as stream:
        assert stream.get_final_text() == text


def test_the_parse_helpers_get_their_type(real):
    response = real.client.responses.parse(**GREEDY, input=QUESTION, text_format=Capital)
    assert isinstance(response.output_parsed, Capital)
    message = anthropic_client(real).messages.parse(
        **GREEDY, messages=user(QUESTION), output_format=Capital, max_tokens=200
    )
    assert isinstance(message.parsed_output, Capital)


def test_a_tool_loop_through_responses(real):
    tool = {"type": "function", **WEATHER, "parameters": CITIES, "strict": True}
    request = GREEDY | {"tools": [tool], "parallel_tool_calls": False, "max_output_tokens": 60}
    items, choice = user("How is the weather in Oslo?"), {"type": "function", "name": "weather"}
    with real.client.responses.stream(**request, input=items, tool_choice=choice) as stream:
        [call] = stream.get_final_response().output
    assert call.parsed_arguments["city"] in ("Oslo", "Lima")
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    answer = real.client.responses.create(**request, input=items, tool_choice="none")
    assert answer.output_text
    assert [item.type for item in answer.output] == ["message"]


def test_a_tool_loop_through_messages(real):
    messages = anthropic_client(real).messages
    request = GREEDY | {"tools": [WEATHER | {"input_schema": CITIES}], "max_tokens": 60}
    turns, choice = user("How is the weather in Oslo?"), {"type": "any", "disable_parallel_tool_use": True}
    with messages.stream(**request, messages=turns, tool_choice=choice) as stream:
        first = stream.get_final_message()
    [use] = first.content
    assert (first.stop_reason, use.input["city"] in ("Oslo", "Lima")) == ("tool_use", True)
    turns += [{"role": "assistant", "content": [use]}]
    turns += user([{"type": "tool_result", "tool_use_id": use.id, "content": "Rain"}])
    answer = messages.create(**request, messages=turns, tool_choice={"type": "none"})
    assert [block.type for block in answer.content] == ["text"]


def test_a_changing_header_and_later_system_messages_keep_the_cache(real):
    def usage(number, turns):
        texts = [f"x-anthropic-billing-header: n={number};", "You report on the weather. " * 20]
        body = {"system": [{"type": "text", "text": text} for text in texts], "messages": turns, "max_tokens": 1}
        return named_events(real, MESSAGES, body | {"tools": [WEATHER | {"input_schema": CITIES}]})[-2]["usage"]

    def step(name):
        use = {"type": "tool_use", "id": name, "name": "weather", "input": {"city": name}}
        result = user([{"type": "tool_result", "tool_use_id": name, "content": "Rain"}])
        return [{"role": "assistant", "content": [use]}, *result, {"role": "system", "content": f"{name} is done."}]

    turns = [*user("Oslo, then Lima."), *step("Oslo")]
    one, two = usage(1, turns), usage(2, turns + step("Lima"))
    assert two["cache_read_input_tokens"] > one["input_tokens"] + one["cache_read_input_tokens"] - PAGE_TOKENS
    assert two["input_tokens"] < two["cache_read_input_tokens"]


def test_a_schema_that_cannot_be_enforced_is_refused_in_the_protocols_terms(real):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    shape = {"format": {"type": "json_schema", "name": "t", "schema": schema, "strict": True}}
    tool = WEATHER | {"strict": True}
    for path, fields, param in [
        (RESPONSES, {"text": shape}, "text.format"),
        (RESPONSES, {"tools": [tool | {"type": "function", "parameters": schema}]}, "tools"),
        (MESSAGES, {"output_config": shape}, "output_config.format"),
        (MESSAGES, {"tools": [tool | {"input_schema": schema}]}, "tools"),
    ]:
        status, reply = real.call(path, {"input": "hi", "messages": user("hi")} | fields)
        assert status == 400
        assert "uniqueItems" in reply["error"]["message"]
        assert param in (reply["error"].get("param") or reply["error"]["message"])


def test_a_regex_holds_a_custom_tools_input(real):
    tool = {"type": "custom", "name": "roll", "format": {"type": "grammar", "syntax": "regex", "definition": "d4|d6"}}
    request = {"tools": [tool], "tool_choice": {"type": "custom", "name": "roll"}, "parallel_tool_calls": False}
    [call] = real.client.responses.create(**GREEDY, **request, input="Roll.").output
    assert call.input in ("d4", "d6")


@needs_specification
@pytest.mark.parametrize("shape", [{"type": "json_object"}, {"type": "json_schema", "name": "t", "schema": CITIES}])
def test_constrained_replies_match_the_specification(real, shape):
    events = named_events(
        real, RESPONSES, {"input": "hi", "text": {"format": shape}, "max_output_tokens": 8, "seed": 1}
    )
    assert events[-1]["response"]["output"][0]["content"][0]["text"].lstrip().startswith("{")
    assert [problem for event in events for problem in problems("ResponseStreamEvent", event)] == []
