from itertools import groupby

import openai
import pytest

from support.agents import FUNCTION, RESPONSES, call, named_events, thought
from support.openapi import needs_specification, problems

PATCH = '*** a "b"\n\t\\ 🦩'
PING = {"type": "function", "name": "ping", "parameters": {"type": "object"}}
TOOLS = [
    FUNCTION,
    {"type": "web_search"},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "namespace", "name": "mcp__a", "description": "Server A.", "tools": [PING]},
]
ASK = {"model": "m", "input": "hi", "tools": TOOLS}
EVERYTHING = (
    thought("Hm.") + "On it." + call("weather", city="Oslo") + call("patch", input=PATCH) + call("mcp__a__ping")
)


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def test_each_kind_of_tool_comes_back_as_its_own_item(server, saying):
    reply = server.client.responses.create(**ASK, extra_body=saying(EVERYTHING))
    reasoning, _, weather, patch, ping = reply.output
    assert (reply.status, reasoning.content[0].text, reply.output_text) == ("completed", "Hm.", "On it.")
    assert (weather.type, weather.name, weather.arguments) == ("function_call", "weather", '{"city": "Oslo"}')
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert (ping.namespace, ping.name, ping.arguments) == ("mcp__a", "ping", "{}")
    assert len({weather.call_id, patch.call_id, ping.call_id}) == 3
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    assert server.log.count("'web_search'") == 1


def test_the_model_is_shown_all_but_the_hosted_tools(admitted):
    text = admitted(RESPONSES, ASK)["text"]
    assert all(word in text for word in ("weather", "patch", "start: /.+/", "mcp__a__ping", "Server A."))
    assert "web_search" not in text
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    text = admitted(RESPONSES, ASK | {"tool_choice": choice})["text"]
    assert "weather" in text and "patch" not in text


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_reply_goes_back_as_the_turn_that_the_model_wrote(server, saying, admitted, summary):
    _, reply = server.call(RESPONSES, ASK | {"reasoning": {"summary": summary}} | saying(EVERYTHING))
    assert reply["output"][0]["summary" if summary else "content"][0]["text"] == "Hm."
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": [{"type": "input_text", "text": "ok"}]}
        for item in reply["output"][2:]
    ]
    text = admitted(RESPONSES, ASK | {"input": [{"role": "user", "content": "hi"}, *reply["output"], *results]})["text"]
    assert EVERYTHING.replace(r"\ud83e\udda9", "🦩") + "<|end|>\n" + "<|start|>tool\nok<|end|>\n" * 3 in text


@pytest.mark.parametrize("burst", [1, 7, 1000])
def test_a_stream_tells_the_whole_reply_in_order(server, saying, burst):
    salt = saying(EVERYTHING, burst=burst, pause=0.002)
    events, (_, whole) = named_events(server, RESPONSES, ASK | salt), server.call(RESPONSES, ASK | salt)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(stem, *part):
        inner = [*(f"{each}.added" for each in part), f"{stem}.delta", f"{stem}.done"]
        return ["output_item.added", *inner, *(f"{each}.done" for each in part), "output_item.done"]

    names = [event["type"].removeprefix("response.") for event in events]
    assert names[:2] == ["created", "in_progress"]
    assert [name for name, _ in groupby(name for name in names[2:] if name != "in_progress")] == [
        *item("reasoning_text", "content_part"),
        *item("output_text", "content_part"),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        *item("function_call_arguments"),
        "completed",
    ]
    final = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    assert (without_ids(final["output"]), final["usage"]) == (without_ids(whole["output"]), whole["usage"])
    deltas = groupby((event for event in events if "delta" in event), lambda event: event["output_index"])
    texts = ["".join(event["delta"] for event in group) for _, group in deltas]
    assert texts == ["Hm.", "On it.", '{"city": "Oslo"}', PATCH, "{}"]


def test_a_cut_off_call_is_incomplete_and_can_be_sent_back(server, saying, admitted):
    salt = saying(call("weather", city="O" * 80))
    last = named_events(server, RESPONSES, ASK | salt | {"max_output_tokens": 70})[-1]
    [item] = last["response"]["output"]
    assert (last["type"], item["status"]) == ("response.incomplete", "incomplete")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert "OOO" in admitted(RESPONSES, ASK | {"input": [item, {"role": "user", "content": "Go on."}]})["text"]


def test_a_failure_ends_the_stream_and_raises_in_the_client(server, saying):
    salt = saying("xy", "fail")
    last = named_events(server, RESPONSES, ASK | salt)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.client.responses.create(**ASK, stream=True, extra_body=salt))
    assert server.call(RESPONSES, ASK | salt)[0] == 503


def test_an_overflow_is_a_400_even_when_streamed(server):
    body = {"input": "x" * 20_000, "stream": True}
    status, reply = server.call(RESPONSES, body)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "context_length_exceeded", "input")


def test_instructions_and_developer_messages_are_merged(admitted):
    items = [{"role": "developer", "content": "BBB"}, {"role": "user", "content": "hi"}]
    assert "system\nAAA\n\nBBB<|end|>" in admitted(RESPONSES, {"instructions": "AAA", "input": items})["text"]


def test_fields_that_change_nothing_are_accepted(server):
    fields = {"store": False, "reasoning": None, "include": ["reasoning.encrypted_content"], "client_metadata": {}}
    fields |= {"prompt_cache_key": "k", "service_tier": "auto", "truncation": "disabled", "text": None}
    assert server.call(RESPONSES, ASK | fields)[0] == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"tools": [TOOLS[1], TOOLS[3] | {"tools": [PING | {"name": "a b"}]}]}, "tools[1].tools[0].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_field(server, fields, param):
    status, reply = server.call(RESPONSES, ASK | fields | {"stream": True})
    assert (status, reply["error"]["param"]) == (400, param)


@needs_specification
@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": "b"}, "tool_choice": {"type": "allowed_tools", "tools": TOOLS[:1]}},
        {"reasoning": {"effort": "low", "summary": "auto"}, "temperature": 0.5},
        {"max_output_tokens": 3, "text": {"format": {"type": "text"}}},
    ],
)
@pytest.mark.parametrize("then", ["end", "fail"])
def test_replies_and_events_match_the_specification(server, saying, fields, then):
    body = ASK | fields | saying(EVERYTHING, then, burst=16)
    status, reply = server.call(RESPONSES, body)
    assert problems("Response" if status == 200 else "ErrorResponse", reply) == []
    for event in named_events(server, RESPONSES, body):
        assert problems("ResponseStreamEvent", event) == [], event
