"""Every server's way to spell a constraint is honoured, or refused by name."""

import json

import pytest

from runtime_host.api.openai_constraints import constraint_of
from runtime_host.chat import JsonObject, RequestError
from runtime_host.chat.schemas import constraint_rule
from support.grammars import judge

SCHEMA = {"enum": ["only this"]}
GBNF = r'root ::= "\"only " ("this") "\""'
LARK = r'start: "\"only this\""'


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "json_schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"strict": "true", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
        {"json_schema": SCHEMA, "grammar": "", "grammar_lazy": False, "grammar_triggers": []},
        {"json_schema": json.dumps(SCHEMA), "response_format": {"type": "text", "json_schema": None}},
        {"structured_outputs": {"json": SCHEMA, "disable_fallback": True, "disable_any_whitespace": False}},
        {"regex": '"only this"'},
        {"grammar": GBNF},
        {"ebnf": GBNF},
        {"guided_grammar": LARK},
        {"structured_outputs": {"grammar": GBNF}},
    ],
    ids=str,
)
def test_each_spelling_holds_the_reply(fields):
    accepts = judge(constraint_rule(constraint_of(fields)))
    assert accepts('"only this"')
    assert not accepts('"that"')
    assert not accepts("{}")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"grammar": GBNF, "grammar_lazy": True}, "grammar_lazy"),
        ({"grammar_triggers": [{"type": 1, "value": "{"}]}, "grammar_triggers"),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": ""}, "guided_whitespace_pattern"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?"}}, "whitespace_pattern"),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}, "disable_any_whitespace"),
        ({"format": SCHEMA}, "format"),
        ({"grammar": GBNF, "json_schema": SCHEMA}, "grammar or json_schema"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "text alone"),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "value"),
        ({"response_format": {"type": "json_schema", "json_schema": {"parameters": SCHEMA}}}, "parameters"),
        ({"response_format": {"type": "json_schema", "schema": {}, "json_schema": {"schema": SCHEMA}}}, "not two"),
    ],
)
def test_an_option_that_is_not_honoured_is_named(fields, named):
    with pytest.raises(RequestError, match=named):
        constraint_of(fields)


def test_a_schema_beside_json_object_is_strict_and_an_empty_one_means_any_object():
    assert constraint_of({"response_format": {"type": "json_object", "schema": SCHEMA}}).strict
    assert isinstance(constraint_of({"response_format": {"type": "json_object", "schema": {}}}), JsonObject)


def test_a_lone_surrogate_in_a_schema_given_as_a_string_is_read_as_in_a_body():
    assert constraint_of({"guided_json": r'{"const": "a\ud83d"}'}).json_schema == {"const": "a\ufffd"}
