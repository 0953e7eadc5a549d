"""What must hold in every protocol."""

import copy
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.agents import CHAT, CITY, CLIENT_TOOL, FUNCTION, MESSAGES, RESPONSES, WEATHER, call, named_events
from support.scripted import journal, script
from support.servers import eventually
from support.text_models import user

OSLO = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CONVERSATION = {
    CHAT: {
        "tools": [{"type": "function", "function": WEATHER | {"parameters": CITY}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            *user("Oslo?"),
            {"role": "assistant", "reasoning_content": "Hm.", "content": "On it."}
            | {"tool_calls": [{"id": "a", "type": "function", "function": OSLO}]},
            {"role": "tool", "tool_call_id": "a", "content": "Rain"},
            {"role": "system", "content": "It is late."},
            *user("So?"),
        ],
    },
    RESPONSES: {
        "tools": [FUNCTION],
        "instructions": "Be brief.",
        "input": [
            *user([{"type": "input_text", "text": "Oslo?"}]),
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "phase": "commentary", "content": [{"type": "output_text", "text": "On it."}]},
            {"type": "function_call", "call_id": "a", **OSLO},
            {"type": "function_call_output", "call_id": "a", "output": "Rain"},
            {"role": "developer", "content": "It is late."},
            *user("So?"),
        ],
    },
    MESSAGES: {
        "tools": [CLIENT_TOOL],
        "system": [{"type": "text", "text": "x-anthropic-billing-header: n=1;"}, {"type": "text", "text": "Be brief."}],
        "messages": [
            *user("Oslo?"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "text", "text": "On it."},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}]),
            {"role": "system", "content": "It is late."},
            *user("So?"),
        ],
    },
}
in_both = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


@in_both
def test_a_conversation_and_its_settings_reach_the_engine_as_they_do_from_chat(admitted, path):
    extras = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.5, "seed": 0, "temperature": 0.5, "top_p": 0.75}
    extras |= {"chat_template_kwargs": {"enable_thinking": False}}
    own, chat = (admitted(each, CONVERSATION[each] | extras) for each in (path, CHAT))
    assert all(words in own["text"] for words in ("Today's", "Hm.", '{"city": "Oslo"}', "Rain", "It is late."))
    for field in ("tokens", "sampling", "sampling_seed", "stop_tokens", "max_tokens"):
        assert own[field] == chat[field]


@in_both
@pytest.mark.parametrize("fields", [{"n": 2}, {"logprobs": True}, {"guided_regex": "a"}])
def test_options_from_other_routes_are_refused_by_name(server, path, fields):
    status, reply = server.call(path, CONVERSATION[path] | fields)
    assert status == 400
    assert all(f" {name}." in reply["error"]["message"] for name in fields)


@pytest.mark.parametrize("burst", [1, 1000])
def test_text_after_a_call_keeps_its_place(server, saying, burst):
    salt = saying("A" + call("weather", city="Oslo") + "B", burst=burst)
    _, response = server.call(RESPONSES, CONVERSATION[RESPONSES] | salt)
    assert [item["type"] for item in response["output"]] == ["message", "function_call", "message"]
    events = named_events(server, MESSAGES, CONVERSATION[MESSAGES] | salt)
    assert [each["content_block"]["type"] for each in events if "content_block" in each] == ["text", "tool_use", "text"]
    assert events[-1] == {"type": "message_stop"}


@in_both
def test_ignore_eos_runs_to_the_limit(server, saying, path):
    body = CONVERSATION[path] | {"ignore_eos": True, "max_tokens": 9, "max_output_tokens": 9}
    assert server.call(path, body | saying("x<|end|>", "repeat"))[1]["usage"]["output_tokens"] == 9


@in_both
def test_long_deltas_come_in_short_lines(server, saying, path):
    body = CONVERSATION[path] | {"max_tokens": 9000, "max_output_tokens": 9000}
    events = named_events(server, path, body | saying("x", "repeat", burst=9000))
    deltas = [json.dumps(event) for event in events if event["type"].endswith("delta")]
    assert sum(map(len, deltas)) > 9000
    assert max(map(len, deltas)) < 4500


@pytest.mark.parametrize(("path", "name", "count"), [(RESPONSES, "response.in_progress", 2), (MESSAGES, "ping", 1)])
def test_a_silent_stream_gets_heartbeats(server, path, name, count):
    body = CONVERSATION[path] | {"stream": True, "cache_salt": script(then="wait")}
    with closing(server.send(path, body)) as connection:
        names = (line for line in connection.getresponse() if line.startswith(b"event:"))
        next(names)
        assert [next(names) for _ in range(count)] == [f"event: {name}\n".encode()] * count


@in_both
@pytest.mark.parametrize("stream", [False, True])
def test_closing_the_connection_frees_the_lane(server, folder, path, stream):
    salt = script([50], "wait")
    with closing(server.send(path, CONVERSATION[path] | {"stream": stream, "cache_salt": salt})):
        eventually(lambda: journal(folder, "admit", salt))
        assert not journal(folder, "retire", salt)
    eventually(lambda: journal(folder, "retire", salt))


OPTIONS = {
    RESPONSES: {
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "metadata": {"a": "b"},
    },
    MESSAGES: {"tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}, "stop_sequences": ["x"]},
}
ODD = [None, True, -1, 1.5, "", "custom", "namespace", "system", "tool_addition", [], [None], [[]], {}, {"type": []}]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


@in_both
@settings(max_examples=250, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=False))
def test_no_body_is_a_server_error(server, path, random):
    body = copy.deepcopy(CONVERSATION[path] | OPTIONS[path])
    node, key = random.choice(list(places(body)))
    node[key] = random.choice(ODD)
    assert server.call(path, body)[0] in (200, 400)
