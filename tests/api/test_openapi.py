import json

import jsonschema
import pytest

from support.scripted import script
from support.servers import SHARED_DATA
from support.text_models import user

SPEC = SHARED_DATA / "openai-openapi.min.json"
pytestmark = pytest.mark.skipif(not SPEC.exists(), reason="OpenAI's specification is not beside the repository")

REQUEST = {"model": "m", "n": 2, "cache_salt": script([50, 200, 60]), "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def problems():
    def modernise(node):
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    components = json.loads(SPEC.read_bytes(), object_hook=modernise)["components"]

    def find(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(value)]

    return find


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2}])
def test_chat_replies_match_the_specification(server, problems, fields):
    request = REQUEST | {"messages": user("hi")} | fields
    assert problems("CreateChatCompletionResponse", server.call("/v1/chat/completions", request)[1]) == []
    *chunks, _ = server.events("/v1/chat/completions", request)
    assert [problems("CreateChatCompletionStreamResponse", json.loads(chunk)) for chunk in chunks] == [[]] * len(chunks)


@pytest.mark.parametrize("fields", [{"echo": True}, {"logprobs": 2}])
def test_completions_match_the_specification(server, problems, fields):
    assert (
        problems("CreateCompletionResponse", server.call("/v1/completions", REQUEST | {"prompt": "a"} | fields)[1])
        == []
    )


def test_models_and_errors_match_the_specification(server, problems):
    assert problems("ListModelsResponse", server.call("/v1/models")[1]) == []
    assert problems("ErrorResponse", server.call("/v1/completions", {})[1]) == []
