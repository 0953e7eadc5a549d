"""A final assistant turn is continued in every protocol."""

import pytest

from support.agents import CHAT, MESSAGES, RESPONSES
from support.text_models import user

BEGUN = [*user("Count."), {"role": "assistant", "content": "One, two,"}]
BODIES = {CHAT: {"messages": BEGUN}, MESSAGES: {"messages": BEGUN}, RESPONSES: {"input": BEGUN}}


def test_the_reply_holds_only_the_new_text(server, saying):
    chat, message, response = (server.call(path, body | saying(" three"))[1] for path, body in BODIES.items())
    assert chat["choices"][0]["message"]["content"] == " three"
    assert [block["text"] for block in message["content"]] == [" three"]
    assert [item["content"][0]["text"] for item in response["output"]] == [" three"]


def test_every_protocol_and_count_has_the_same_prompt(server, admitted):
    tokens = server.call("/tokenize", BODIES[CHAT])[1]["tokens"]
    assert [admitted(path, body)["tokens"] for path, body in BODIES.items()] == [tokens] * 3
    assert admitted(CHAT, BODIES[CHAT])["text"].endswith("One, two,")
    assert server.call(f"{MESSAGES}/count_tokens", BODIES[MESSAGES])[1] == {"input_tokens": len(tokens)}
    as_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    assert admitted(CHAT, BODIES[CHAT] | as_vllm)["tokens"] == tokens


@pytest.mark.parametrize("path", BODIES)
def test_the_last_turn_can_be_closed_with_or_without_a_new_one(admitted, path):
    closed = admitted(path, BODIES[path] | {"add_generation_prompt": False})["text"]
    opened = admitted(path, BODIES[path] | {"add_generation_prompt": True})["text"]
    assert opened == admitted(path, BODIES[path] | {"continue_final_message": False})["text"]
    assert opened.startswith(closed)
    assert "assistant" in opened.removeprefix(closed)
    assert closed.partition("One, two,")[2].strip()


@pytest.mark.parametrize(
    "fields", [{"add_generation_prompt": True}, {"messages": user("hi")}, {"response_format": {"type": "json_object"}}]
)
def test_a_continuation_that_cannot_be_made_is_refused(server, fields):
    status, reply = server.call(CHAT, BODIES[CHAT] | {"continue_final_message": True} | fields)
    assert (status, "continue_final_message" in reply["error"]["message"]) == (400, True)


def test_a_continued_thought_keeps_its_line_breaks(server, saying):
    messages = [*user("Count."), {"role": "assistant", "content": "", "reasoning_content": "First, one."}]
    [choice] = server.call(CHAT, {"messages": messages} | saying("\n\nThen two.</think>\n\nDone"))[1]["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("\n\nThen two.", "Done")
