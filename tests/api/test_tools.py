"""Tools, reasoning and constraints through the server, with scripted replies."""

import json

import openai
import pytest

from runtime_host import load
from support.formats import OWN, WEATHER, calling, said
from support.openapi import needs_specification, problems
from support.scripted import install, journal, script
from support.servers import serving
from support.text_models import save_text_model, spell, user

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
THOUGHT = "<think>\nTwo cities.\n</think>"
REPLY = f"{THOUGHT}\n\nLooking.\n{CALL % 'Oslo'}\n{CALL % 'Lima'}"
MARKERS = {"special": ["<tool_call>", "</tool_call>"], "added": ["<think>", "</think>"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("agent"), template=OWN["hermes"], **MARKERS)


@pytest.fixture(scope="module")
def agent(folder, tmp_path_factory):
    lacking = {"grammars": "It has no masks."}
    free = save_text_model(tmp_path_factory.mktemp("free"), template=OWN["hermes"], capabilities=lacking, **MARKERS)
    with serving(folder, free, f"--alias=m={folder}", f"--alias=free={free}", "--context", 2048) as running:
        yield running


def asking(folder, reply=REPLY, burst=1, **fields):
    salt = script(spell(folder, reply), burst=burst)
    return {"model": "m", "messages": user("hi"), "tools": TOOLS, "cache_salt": salt} | fields


@pytest.mark.parametrize("burst", [1, 7, 999])
def test_the_clients_stream_helper_gives_the_whole_reply(agent, folder, burst):
    request = asking(folder, burst=burst, n=2, stream_options={"include_usage": True})
    request["extra_body"] = {"cache_salt": request.pop("cache_salt")}
    with agent.client.chat.completions.stream(**request) as stream:
        replies = [stream.get_final_completion(), agent.client.chat.completions.create(**request)]
    for reply in replies:
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * len(spell(folder, THOUGHT))
        assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
        for choice in reply.choices:
            message = choice.message
            assert (message.reasoning_content, message.content) == ("Two cities.", "Looking.")
            assert [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls] == [
                ("function", "weather", json.dumps({"city": city})) for city in ("Oslo", "Lima")
            ]
            assert choice.finish_reason == "tool_calls"


@needs_specification
@pytest.mark.parametrize("fields", [{}, {"max_tokens": 70}, {"logprobs": True}, {"reply": CALL % "Oslo"}], ids=str)
def test_replies_and_chunks_match_the_specification(agent, folder, fields):
    request = asking(folder, stream_options={"include_usage": True}, **fields)
    assert problems("CreateChatCompletionResponse", agent.call(CHAT, request)[1]) == []
    *chunks, _ = agent.events(CHAT, request)
    assert [problems("CreateChatCompletionStreamResponse", json.loads(chunk)) for chunk in chunks] == [[]] * len(chunks)


def test_a_cut_off_call_ends_with_length_and_can_be_sent_back(agent, folder):
    limit = len(spell(folder, (CALL % "Oslo").partition("lo")[0]))
    [choice] = agent.call(CHAT, asking(folder, CALL % "Oslo", max_tokens=limit))[1]["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", None)
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Os'
    assert agent.call(CHAT, asking(folder, messages=[*user("hi"), choice["message"], *user("again")]))[0] == 200


def test_only_requests_that_need_a_grammar_get_one(agent, folder):
    for fields, held in (({}, True), ({"tools": []}, False), ({"tools": [], "guided_choice": ["a"]}, True)):
        request = asking(folder, **fields)
        agent.call(CHAT, request)
        assert [entry["grammar"] is not None for entry in journal(folder, "admit", request["cache_salt"])] == [held]


def test_tokenize_counts_the_tools_as_a_chat_does(agent, folder):
    request = asking(folder, messages=[*user("hi"), *calling(("weather", {"city": "Oslo"}))])
    count = agent.call("/tokenize", request)[1]["count"]
    assert count == agent.call(CHAT, request)[1]["usage"]["prompt_tokens"]
    assert count > agent.call("/tokenize", request | {"tools": []})[1]["count"]


def test_a_backend_with_no_grammars_has_tools_and_refuses_what_it_cannot_hold(agent, folder):
    assert agent.call(CHAT, asking(folder, model="free"))[1]["choices"][0]["finish_reason"] == "tool_calls"
    for fields in (
        {"tool_choice": "required"},
        {"parallel_tool_calls": False},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]},
    ):
        with pytest.raises(openai.BadRequestError, match="It has no masks") as caught:
            agent.client.chat.completions.create(**{"model": "free", "messages": user("hi"), "tools": TOOLS} | fields)
        assert [caught.value.param] == [*fields]


def test_python_gets_the_same_events(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, scripted="support.scripted"))
    settings = {"tools": [WEATHER], "cache_salt": script(spell(folder, REPLY))}
    with load(folder) as model:
        [whole] = model.chat(user("hi"), **settings).choices
        pieces = list(model.stream_chat(user("hi"), **settings))
    assert said(whole) == ("Two cities.", "Looking.", [("weather", {"city": city}) for city in ("Oslo", "Lima")])
    assert "".join(call.arguments for piece in pieces for call in piece.calls) == '{"city": "Oslo"}{"city": "Lima"}'
