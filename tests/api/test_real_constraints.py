"""Constraints that once broke a reply, on a published model."""

import json

import pytest

from support.servers import serving
from support.text_models import user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = {
    "type": "object",
    "properties": {f"field_{number}": {"type": "boolean"} for number in range(520)} | {"last": {"const": 1}},
    "required": ["last"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def ask():
    with serving(MODEL, "--backend", "cpu_amx", "--threads", 1, "--kv-tokens", 1024, "--context", 512) as server:

        def ask(**fields):
            request = {"model": MODEL, "messages": user("Say yes."), "temperature": 0, "max_tokens": 40}
            status, reply = server.call("/v1/chat/completions", request | fields)
            assert status == 200, reply
            return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]

        yield ask


def test_a_schema_beside_json_object_gives_its_control_characters_exactly(ask):
    text = "a\x00b\x01\x1b\x7f"
    content, finish = ask(response_format={"type": "json_object", "schema": {"const": text}})
    assert (json.loads(content), finish) == (text, "stop")


def test_an_object_of_hundreds_of_optional_properties_is_written(ask):
    content, _ = ask(json_schema=WIDE)
    assert content.lstrip("{ \n\t").startswith(('"field_', '"last"'))
    assert ":" in content


def test_a_recursive_gbnf_grammar_holds_the_reply(ask):
    content, finish = ask(grammar='root ::= "[" answer "]"\nanswer ::= "yes" | "no" | "<" answer ">"')
    assert (content.strip("[<>]") in ("yes", "no"), content[0], finish) == (True, "[", "stop")
