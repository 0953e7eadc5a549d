"""Replies are checked token by token against llguidance's own masks."""

import json
import random
from functools import cache

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from runtime_host.chat import RequestError
from support.formats import WEATHER, said
from support.text_models import END

OSLO = ("weather", {"city": "Oslo"})
NOW = {"name": "now"}
NODE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 2}},
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^\\d{3}$"},
        "count": {"type": ["integer", "null"], "minimum": 1, "maximum": 20},
        "flag": {"type": "boolean"},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/Node"},
        "unit": {"enum": ["C", "CC", 7]},
    },
    "required": ["count", "unit"],
    "$defs": {"Node": NODE},
}
STRICT = {"name": "f", "parameters": SCHEMA, "strict": True}
LEAST = {"count": None, "unit": "C"}
FULL = {"code": "007", "count": 20, "flag": True, "map": {"k": False}, "note": None, "tree": {"kids": [{}]}, "unit": 7}
ANSWER = {"type": "json_schema", "strict": True, "json_schema": {"type": "object", "required": ["city"]}}


@cache
def lexicon(family):
    return LLTokenizer(family.tokenizer.backend_tokenizer.to_str(), eos_token=END)


def matcher(family, **fields):
    made = LLMatcher(lexicon(family), family.grammar(**fields), log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def allowed(walker):
    return [token for token, bias in enumerate(walker.compute_logit_bias()) if bias]


def accepts(family, reply, **fields):
    walker = matcher(family, **fields)
    tokens = family.vocabulary.encode(reply) if isinstance(reply, str) else reply
    return all(token in allowed(walker) and walker.consume_token(token) for token in tokens) and END in allowed(walker)


@pytest.mark.parametrize("choice", ["auto", "required", {"name": "f"}], ids=str)
def test_a_grammar_accepts_what_its_template_renders(family, choice):
    fields = {"tools": [WEATHER, STRICT, NOW], "tool_choice": choice, "reasoning_effort": "high"}
    for arguments in (LEAST, FULL):
        assert accepts(family, family.reply(("f", arguments), reasoning="Hm.", **fields), **fields)
    for call in (OSLO, ("now", {})):
        assert accepts(family, family.reply(call, **fields), **fields) == (choice != {"name": "f"})
    assert accepts(family, family.reply(content="Hello {", **fields), **fields) == (choice == "auto")


@pytest.mark.parametrize(
    "wrong",
    [
        {"count": 21},
        {"count": "x"},
        {"unit": "F"},
        {"code": "12"},
        {"note": "seven"},
        {"tree": {"kids": [1]}},
        {"z": 1},
    ],
    ids=str,
)
def test_arguments_are_held_to_their_schema(family, wrong):
    arguments = dict(sorted((LEAST | wrong).items()))
    assert not accepts(family, family.reply(("f", arguments), tools=[STRICT]), tools=[STRICT])


def test_tool_choice_and_parallel_calls_limit_the_calls(family):
    one = family.reply(OSLO)
    bare = family.template.history.calls.bare
    two = f"{one}; {one}" if bare else family.reply(OSLO, OSLO)
    assert accepts(family, two)
    assert accepts(family, one, parallel_tool_calls=False)
    assert not accepts(family, two, parallel_tool_calls=False)
    assert not accepts(family, two, tool_choice={"name": "weather"})
    assert not accepts(family, family.reply(("weather", {})))
    assert accepts(family, family.reply(content="Hello", tool_choice="none"), tool_choice="none")
    if not bare:
        assert accepts(family, family.reply(OSLO, content="I will look.\n"))
        assert not accepts(family, family.reply(("other", {})))
        assert not accepts(family, one, tool_choice="none")


def test_a_string_may_hold_a_closing_tag(family):
    before, after = family.reply(OSLO).split("sl")
    parts = [before, *"</tool_call> </parameter> </function><tool_call|>", after]
    tokens = [token for part in parts for token in family.vocabulary.encode(part)]
    assert accepts(family, tokens)
    assert said(family.read(tokens))[2] == [("weather", {"city": f"O{''.join(parts[1:-1])}o"})]


def test_a_schema_allows_a_thought_and_then_a_call_or_an_answer(family):
    fields = {"constraint": ANSWER, "reasoning_effort": "low"}
    assert accepts(family, family.reply(OSLO, reasoning="So {", **fields), **fields)
    for answer, valid in (('{"city": "Oslo"}', True), ('{"city":1,"name":"x"}', True), ("{}", False), ("No", False)):
        reply = family.reply(content=answer, reasoning="So {", **fields)
        assert accepts(family, reply, **fields) == valid
        assert family.read(reply, **fields).text == answer


def test_whatever_the_grammar_lets_through_parses_to_valid_arguments(family):
    fields, chance = {"tools": [STRICT], "tool_choice": {"name": "f"}, "reasoning_effort": "none"}, random.Random(0)
    closers = {token for text in ('"', "}", "]", ":", "\n", '<|"|>') for token in family.vocabulary.encode(text)}
    start, finished = matcher(family, **fields), 0
    for _ in range(12):
        walker, tokens = start.deep_copy(), []
        while len(tokens) < 600 and END not in (options := allowed(walker)):
            tokens.append(chance.choices(options, [30 if token in closers else 1 for token in options])[0])
            walker.consume_token(tokens[-1])
        if len(tokens) < 600:
            finished += 1
            [(_, arguments)] = said(family.read(tokens, **fields))[2]
            jsonschema.validate(arguments, SCHEMA)
    assert finished


def test_odd_schemas_do_not_fail_a_loose_tool(families):
    odd = [
        {"type": "object", "properties": {}},
        {"properties": {"a": {"type": "array", "items": {"type": "string", "maxLength": 100000, "pattern": "\\S"}}}},
        {"properties": {"a": {"$ref": "#/properties/a"}, "b": {"$ref": "#/none"}, "c": False, "d:e": {"const": [{}]}}},
        {"properties": {"a": {"type": 5, "enum": 5}, "b": {"type": "array", "uniqueItems": True}}, "required": [[]]},
        {"properties": {"a": {"type": "integer", "minimum": 5, "maximum": 1}, "b": {"enum": ["", "a"]}}},
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": 7},
    ]
    tools = [WEATHER, *({"name": f"t{index}", "parameters": schema} for index, schema in enumerate(odd))]
    for family in map(families, ["hermes", "xml", "quoted"]):
        assert accepts(family, family.reply(OSLO), tools=tools)


@pytest.mark.parametrize(
    ("name", "schema", "keyword"),
    [
        ("hermes", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("xml", {"type": "string", "format": "date"}, "format"),
        ("quoted", {"type": "object", "patternProperties": {"^a": {"type": "null"}}}, "patternProperties"),
    ],
)
def test_a_strict_tool_is_enforced_or_refused_by_keyword(families, name, schema, keyword):
    with pytest.raises(RequestError, match=f"lookup.*{keyword}"):
        families(name).grammar(tools=[{"name": "lookup", "strict": True, "parameters": {"properties": {"a": schema}}}])


@pytest.mark.parametrize("name", ["hermes", "xml", "quoted"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "(^a$)|(^b$)"}, "b", "xbx"),
        ({"type": "string", "pattern": "(?i)^ab"}, "ABc", "cab"),
        ({"type": "string", "pattern": "a$|b$"}, "xa", "ax"),
        ({"type": "string", "pattern": "^\\d\\$"}, "5$ each", "5"),
        ({"type": "string", "pattern": "[^a$]"}, "aba", "aa"),
        ({"enum": ["a", "bb"], "minLength": 2}, "bb", "a"),
        ({"enum": [1, 5, "x"], "minimum": 3}, 5, 1),
        ({"enum": [[], [1]], "minItems": 1}, [1], []),
        ({"$id": "a", "$ref": "#/$defs/b", "$defs": {"b": {"type": "null"}}}, None, 1),
    ],
    ids=str,
)
def test_every_notation_keeps_anchors_and_the_limits_beside_an_enum(families, name, schema, good, bad):
    family, tools = families(name), [{"name": "f", "strict": True, "parameters": {"properties": {"a": schema}}}]
    verdicts = [accepts(family, family.reply(("f", {"a": value}), tools=tools), tools=tools) for value in (good, bad)]
    assert verdicts == [True, False]


def test_a_strict_tool_must_take_an_object(families):
    with pytest.raises(RequestError, match="must be object"):
        families("hermes").grammar(tools=[{"name": "f", "strict": True, "parameters": {"type": "array"}}])


@pytest.mark.parametrize(("begin", "trigger"), [("<f=a>", "<f="), ("<|tool_call>a", "<|tool_call>")])
def test_structural_tags_bind_only_what_follows_a_trigger(families, begin, trigger):
    structure = {"begin": begin, "schema": {"type": "array"}, "end": "<tool_call|>"}
    fields = {"tools": [], "constraint": {"type": "structural_tag", "structures": [structure], "triggers": [trigger]}}
    quoted, text = families("quoted"), f"See {begin}{json.dumps([1])}<tool_call|> and {begin}[]<tool_call|>."
    assert accepts(quoted, text, **fields)
    assert quoted.read(text, **fields).text == text
    assert not accepts(quoted, text.replace("[]", "{}"), **fields)
    assert not accepts(quoted, f"See {trigger}b", **fields)
