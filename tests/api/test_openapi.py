import json

import pytest

from support.openapi import needs_specification, problems
from support.scripted import script
from support.text_models import user

pytestmark = needs_specification

REQUEST = {"model": "m", "n": 2, "cache_salt": script([50, 200, 60]), "stream_options": {"include_usage": True}}


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2}])
def test_chat_replies_match_the_specification(server, fields):
    request = REQUEST | {"messages": user("hi")} | fields
    assert problems("CreateChatCompletionResponse", server.call("/v1/chat/completions", request)[1]) == []
    *chunks, _ = server.events("/v1/chat/completions", request)
    assert [problems("CreateChatCompletionStreamResponse", json.loads(chunk)) for chunk in chunks] == [[]] * len(chunks)


@pytest.mark.parametrize("fields", [{"echo": True}, {"logprobs": 2}])
def test_completions_match_the_specification(server, fields):
    assert (
        problems("CreateCompletionResponse", server.call("/v1/completions", REQUEST | {"prompt": "a"} | fields)[1])
        == []
    )


def test_models_and_errors_match_the_specification(server):
    assert problems("ListModelsResponse", server.call("/v1/models")[1]) == []
    assert problems("ErrorResponse", server.call("/v1/completions", {})[1]) == []
