"""Tools and constraints on a published model whose template knows no tools."""

import json
import re
from typing import Annotated, Literal

import openai
import psutil
import pytest
from pydantic import BaseModel, Field

from runtime_host.spec import PAGE_TOKENS
from support.servers import serving
from support.text_models import user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 96}


class Weather(BaseModel):
    """The weather in a city."""

    city: Annotated[str, Field(max_length=12)]
    unit: Literal["celsius", "fahrenheit"]


class Report(BaseModel):
    sunny: bool
    place: Weather | None


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def real():
    with serving(MODEL, "--backend", "cpu_amx", "--kv-tokens", 2048, "--context", 1024) as server:
        yield server


def test_a_tool_loop_runs_through_the_clients_helpers_and_reuses_the_cache(real):
    chats, messages = real.client.chat.completions, user("What is the weather in Oslo?")
    first = chats.parse(**GREEDY, messages=messages, tools=TOOLS, tool_choice="required")
    [call] = first.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert first.choices[0].finish_reason == "tool_calls"
    with chats.stream(**GREEDY, messages=messages, tools=TOOLS, tool_choice=NAMED) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
    assert "".join(pieces) == call.function.arguments
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees."}]
    second = chats.create(**GREEDY, messages=messages, tools=TOOLS)
    assert second.choices[0].message.content or second.choices[0].message.tool_calls
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - PAGE_TOKENS


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "with tools"])
def test_a_response_schema_is_parsed_whole_and_streamed(real, tools):
    request = GREEDY | {"messages": user("Is Oslo sunny?"), "response_format": Report, "tools": tools}
    whole = real.client.chat.completions.parse(**request).choices[0].message
    with real.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert isinstance(whole.parsed, Report) or whole.tool_calls
    assert streamed.parsed == whole.parsed


TAGS = {"structures": [{"begin": "<n>", "schema": {"const": 7}, "end": "</n>"}], "triggers": ["<"]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r" \d{3}"}, r" \d{3}"),
        ({"structured_outputs": {"regex": "[a-c]{2}"}}, "[a-c]{2}"),
        ({"guided_choice": ["red", "blue"]}, "red|blue"),
        ({"structured_outputs": {"choice": ["red", "blue"]}}, "red|blue"),
        ({"guided_json": json.dumps({"enum": [True]})}, "true"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r"(?s)\{.*"),
        ({"response_format": {"type": "structural_tag", **TAGS}, "logit_bias": {"44": 100}}, r"(?s)<n>\s*7\s*</n>.*"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_each_spelling_of_a_constraint_holds_on_both_routes(real, fields, pattern):
    body = GREEDY | {"max_tokens": 12} | fields
    [chat] = real.call("/v1/chat/completions", body | {"messages": user("Say something.")})[1]["choices"]
    [completion] = real.call("/v1/completions", body | {"prompt": "It is"})[1]["choices"]
    assert re.fullmatch(pattern, chat["message"]["content"])
    assert re.fullmatch(pattern, completion["text"])


@pytest.mark.skipif(not psutil.LINUX, reason="only glibc is asked to return memory")
def test_tokenising_a_long_text_leaves_no_memory_behind(real):
    process = psutil.Process(real.process.pid)
    before = process.memory_info().rss
    assert real.call("/tokenize", {"prompt": "a b " * 1_000_000})[1]["count"] >= 2_000_000
    assert process.memory_info().rss - before < 64 * 2**20
