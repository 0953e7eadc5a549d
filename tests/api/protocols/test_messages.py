from itertools import groupby

import anthropic
import pytest

from support.agents import CLIENT_TOOL, MESSAGES, anthropic_client, call, named_events, thought
from support.text_models import user

ASK = {"model": "m", "max_tokens": 500, "messages": user("hi"), "tools": [CLIENT_TOOL]}
EVERYTHING = thought("Hm.") + "On it." + call("weather", city="Oslo") + call("weather", city="Lima")
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]}


@pytest.fixture
def messages(server):
    return anthropic_client(server).messages


def result(content, **fields):
    return user([{"type": "tool_result", "tool_use_id": "a", "content": content, **fields}])


def blocks(reply):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in reply.content]


@pytest.mark.parametrize("burst", [1, 7, 1000])
def test_streamed_and_whole_replies_have_the_same_blocks(messages, saying, burst):
    salt = saying(EVERYTHING, burst=burst, pause=0.002)
    whole = messages.create(**ASK, extra_body=salt)
    with messages.stream(**ASK, extra_body=salt) as stream:
        streamed = stream.get_final_message()
    for reply in (whole, streamed):
        assert blocks(reply) == [
            {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
            {"type": "text", "text": "On it."},
            {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
            {"type": "tool_use", "name": "weather", "input": {"city": "Lima"}},
        ]
        assert reply.stop_reason == "tool_use"
    assert streamed.usage == whole.usage
    assert (
        whole.usage.input_tokens
        == messages.count_tokens(model="m", messages=user("hi"), tools=[CLIENT_TOOL]).input_tokens
    )


def test_events_come_in_order(server, saying):
    events = named_events(server, MESSAGES, ASK | saying(EVERYTHING))
    steps = ((event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events)
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    assert [step for step, _ in groupby(step for step in steps if step[0] != "ping")] == [
        ("message_start", None),
        *((name, i) for i, own in enumerate(deltas) for name in ("content_block_start", *own, "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_goes_back_as_the_turn_that_the_model_wrote(messages, saying, admitted, display):
    with messages.stream(**ASK, thinking={"type": "adaptive", "display": display}, extra_body=saying(EVERYTHING)) as s:
        content = [block.model_dump(exclude_none=True) for block in s.get_final_message().content]
    assert content[0]["thinking"] == ("" if display == "omitted" else "Hm.")
    answers = [
        {"type": "tool_result", "tool_use_id": content[2]["id"], "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": content[3]["id"], "content": "No such city", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    turns = [*user("hi"), {"role": "assistant", "content": content}, *user(answers)]
    expected = [EVERYTHING, "tool\nRain", "tool\nError:\nNo such city", "user\nWell?"]
    assert "<|end|>\n<|start|>".join(expected) in admitted(MESSAGES, ASK | {"messages": turns})["text"]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "x;y", "end_turn", None),
        ({"stop_sequences": ["!", ";"]}, "x", "stop_sequence", ";"),
        ({"max_tokens": 2}, "x;", "max_tokens", None),
    ],
)
def test_a_reply_says_why_it_stopped(messages, saying, fields, text, reason, sequence):
    with messages.stream(**ASK | fields, extra_body=saying("x;y")) as stream:
        for reply in (stream.get_final_message(), messages.create(**ASK | fields, extra_body=saying("x;y"))):
            assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (text, reason, sequence)


def test_a_cut_off_call_keeps_its_complete_arguments(messages, saying):
    reply = messages.create(**ASK | {"max_tokens": 70}, extra_body=saying(call("weather", day=1, city="O" * 80)))
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {"day": 1})


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "assistant\n"),
        ({"thinking": {"type": "disabled"}}, "</think>\n\n"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "assistant max\n"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "assistant low\n"),
        ({"messages": [*user("hi"), {"role": "system", "output_config": {"effort": "low"}}]}, "assistant low\n"),
    ],
)
def test_thinking_and_effort_reach_the_template(admitted, fields, ending):
    assert admitted(MESSAGES, ASK | fields)["text"].endswith(ending)


def test_a_system_message_stays_in_place_until_it_is_cleared(admitted):
    turns = [*user("hi"), {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}]
    assert "hi<|end|>\n<|start|>system\nBe brief." in admitted(MESSAGES, {"messages": turns})["text"]
    assert "Be brief." not in admitted(MESSAGES, {"messages": [*turns, *user("more")]})["text"]


def test_the_conversation_can_load_add_and_remove_tools(admitted):
    late = CLIENT_TOOL | {"name": "late", "description": "A late one.", "defer_loading": True}

    def offered(*turns, tools=(CLIENT_TOOL, late)):
        text = admitted(MESSAGES, {"tools": tools, "messages": [*user("hi"), *turns]})["text"]
        return [tool["name"] for tool in (CLIENT_TOOL, late) if tool["description"] in text]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    assert offered() == ["weather"]
    assert offered(USE, *result([{"type": "tool_reference", "tool_name": "late"}])) == ["weather", "late"]
    assert offered(change("tool_addition", type="tool_reference", name="late")) == ["weather", "late"]
    assert offered(change("tool_addition", type="tool_definition", definition=late), tools=[]) == ["late"]
    assert offered(change("tool_removal", type="tool_reference", name="weather")) == []


def test_a_failure_ends_the_stream_with_an_error_event(server, messages, saying):
    with pytest.raises(anthropic.APIError, match="not finite"):
        list(messages.create(**ASK, stream=True, extra_body=saying("xy", "fail")))
    status, reply = server.call(MESSAGES, ASK | saying("xy", "fail"))
    assert (status, reply["error"]["type"]) == (503, "api_error")


def test_an_overflow_has_the_hosted_wording(server):
    body = {"messages": user("x" * 20_000), "stream": True}
    tokens = server.call(f"{MESSAGES}/count_tokens", body)[1]["input_tokens"]
    status, reply = server.call(MESSAGES, body)
    assert (status, reply["error"]["message"]) == (400, f"prompt is too long: {tokens} tokens > 16383 maximum")


def test_fields_that_change_nothing_are_accepted(server):
    fields = {"metadata": {"user_id": "u"}, "cache_control": {}, "context_management": {"edits": []}, "novelty": 1}
    status, reply = server.call(f"{MESSAGES}?beta=true", ASK | fields, {"x-api-key": server.key, "anthropic-beta": "x"})
    assert (status, reply["context_management"]) == (200, {"applied_edits": []})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": user([{"type": "document", "source": {"type": "url"}}])}, "content[0].source.type"),
        ({"messages": [*user("hi"), USE, *result([{"type": "audio"}])]}, "messages[2].content[0].content[0].type"),
        ({"messages": user(None)}, "messages[0].content"),
        ({"system": [{"type": "text"}]}, "system[0].text"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        ({"output_config": {"effort": "!"}}, "output_config.effort"),
    ],
)
def test_a_refusal_names_the_field(server, fields, words):
    status, reply = server.call(MESSAGES, ASK | fields | {"stream": True})
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "kind"),
    [
        ("", "{", {}, 400, "invalid_request_error"),
        ("/count_tokens", ASK, {"authorization": "Bearer wrong"}, 401, "authentication_error"),
        ("", ASK, {"origin": "https://page.example"}, 403, "permission_error"),
        ("", ASK | {"model": "absent"}, {}, 404, "not_found_error"),
        ("/batches", ASK, {}, 404, "not_found_error"),
        ("", None, {}, 405, "invalid_request_error"),
        ("", "", {"content-length": str(2**30)}, 413, "request_too_large"),
    ],
)
def test_every_failure_has_this_protocols_shape(server, path, body, headers, status, kind):
    given, reply = server.call(MESSAGES + path, body, server.headers | headers)
    assert (given, reply["type"], reply["error"]["type"]) == (status, "error", kind)
    assert reply["error"].keys() == {"type", "message"}
