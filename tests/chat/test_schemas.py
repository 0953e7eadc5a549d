"""What the rules for schemas, patterns and choices let through, checked a byte at a time with no model."""

import json
import re

import pytest

from runtime_host.chat.checked import RequestError
from runtime_host.chat.schemas import choice_rule, json_rule, literal, regex_rule
from support.grammars import judge
from support.servers import SHARED_DATA

PUBLIC = SHARED_DATA / "json-schemas.jsonl"
AWKWARD = ["", "a", "ab", 'say "hi"\\', "a/b|c*", "two\nlines\r\t\x00\x7f", "é😀²", '" | <|end|> // x', "%json {}"]
PETS = {
    "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
    "$defs": {
        kind: {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}
        for kind in ("cat", "dog")
    },
}


def strictly(schema):
    return judge(json_rule(schema, True, "response_format"))


def holding(schema):
    return {"type": "object", "properties": {"n": {"type": "integer"}, "a/b": schema}, "required": ["n"]}


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public schemas are not beside this checkout")
def test_public_schemas_are_enforced_or_refused_by_name():
    cases = list(map(json.loads, PUBLIC.read_text().splitlines()))
    compiled, valid = 0, []
    for case in cases:
        judge(json_rule(case["schema"], False, "tools"))
        try:
            accepts = strictly(case["schema"])
        except RequestError as error:
            keyword = re.search(r'"([$\w]+)" at #', str(error))[1]
            assert f'"{keyword}"' in json.dumps(case["schema"])
            continue
        compiled += 1
        for test in case["tests"]:
            accepted = accepts(json.dumps(test["data"], ensure_ascii=False))
            assert test["valid"] or not accepted, case["id"]
            valid += [accepted] * test["valid"]
    assert compiled >= 0.9 * len(cases)
    assert sum(valid) >= 0.9 * len(valid), "only the order of keys should keep a valid instance out"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (True, '[1, {"a": null}]', "[1,]"),
        ({"$defs": {"Z": {"$ref": "#/$defs/B"}, "B": {"type": "boolean"}}, "$ref": "#/$defs/Z"}, "true", "1"),
        ({"$ref": "#/$defs/Z", "$defs": {"B": {"type": "boolean"}, "Z": {"$ref": "#/$defs/B"}}}, "true", "1"),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", "[[1]]"),
        (
            {"$defs": {"T": False}, "items": {"$id": "in", "$defs": {"T": {"const": 1}}, "$ref": "#/$defs/T"}},
            "[1]",
            "[2]",
        ),
        ({"type": "string", "pattern": "^\\d{3}$"}, '"123"', '"12٣"'),
        ({"type": "integer", "maximum": 9007199254740991}, "9007199254740991", "9007199254740992"),
        ({"type": "integer", "maximum": 2**63 - 1}, "5", str(2**63)),
        ({"type": "integer", "format": "int32", "minimum": 3}, "3", str(2**31)),
        ({"type": "integer", "format": "int32", "minimum": 3}, str(2**31 - 1), "2"),
        ({"type": "array", "items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null, 1]"),
        ({"prefixItems": [{"type": "null"}], "additionalItems": True}, "[null, 1]", "[1]"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"type": "array", "maxItems": 2**31 - 1, "uniqueItems": False}, "[1, 1]", "1"),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date-time"}, '"2023-02-28T10:00:00Z"', '"1900-02-29T10:00:00Z"'),
        ({"type": "string", "format": "uri-template"}, '"file:///{dir}/a%20b{?x,y*}"', '"/{dir"'),
        (PETS, '{"kind": "dog"}', '{"kind": "cow"}'),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "null", "1"),
        ({"properties": {"a": {"type": "string"}}}, '{"a": "", "b": 1}', '{"\\u0061": 1}'),
        ({"type": "object", "x-guidance": {"whitespace_pattern": " +"}}, "{ }", "{  }"),
        ({"type": "object"}, '{\n  "a": 1\n}', "{\n\n\n}"),
        ({"type": "object"}, "{}", "{} "),
    ],
)
def test_a_strict_schema_is_enforced(schema, good, bad):
    accepts = strictly(schema)
    assert accepts(good)
    assert not accepts(bad)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"type": "integer", "not": {"multipleOf": 3}}),
        ("dependencies", {"dependencies": ["a"]}),
        ("oneOf", {"type": "string", "oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}),
        ("pattern", {"type": "string", "pattern": "a(?!no)"}),
        ("propertyNames", {"propertyNames": {"pattern": "^a", "maxLength": 3}}),
        ("patternProperties", {"patternProperties": {"^a": {"type": "null"}, "b$": {"type": "string"}}}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("$ref", {"$ref": "other.json#/a"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("const", {"const": 2**53 + 1}),
        ("minimum", {"minimum": float("nan")}),
        ("minProperties", {"minProperties": 2}),
        ("minItems", {"minItems": 10**9}),
        ("maxLength", {"maxLength": "long"}),
        ("type", {"type": "text"}),
        ("required", {"required": "a"}),
        ("properties", {"properties": []}),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_or_let_go_alone(keyword, schema):
    with pytest.raises(RequestError, match=re.escape(f'"{keyword}" at #/properties/a~1b: ')) as refusal:
        strictly(holding(schema))
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")

    accepts = judge(json_rule(holding(schema), False, "tools"))
    assert accepts('{"n": 1}')
    assert not accepts('{"n": "1"}')


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        ({"type": "object", "properties": {}}, "{}"),
        ({"type": "string", "maxLength": 100000}, '"hi"'),
        ({"type": "string", "pattern": "\\S"}, '" a "'),
        ({"type": "string", "nullable": True}, "null"),
        ({"type": "integer", "format": "int64", "maximum": 2**63 - 1}, str(2**62)),
        ({"patternProperties": {"(?=a)": True}, "additionalProperties": False}, '{"a": 1}'),
        ({"properties": {str(n): {"pattern": f"(?={n})"} for n in range(20)}}, '{"19": "19"}'),
    ],
)
def test_a_loose_schema_lets_its_instances_through(schema, good):
    assert judge(json_rule(holding(schema), False, "tools"))(f'{{"n": 1, "a/b": {good}}}')


def test_schemas_that_are_endless_or_empty_are_refused():
    chain = {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}, "$ref": "#/$defs/0"}
    deep = {}
    for _ in range(5000):
        deep = {"items": deep}
    backwards = {"$defs": {str(n): {"items": each} for n, each in chain["$defs"].items()} | {"5000": {}}}
    backwards["prefixItems"] = [{"$ref": f"#/$defs/{n}"} for n in range(5000, 0, -1)]
    keys = dict.fromkeys(map(str, range(60000)), 1)
    for schema in (chain, backwards, deep, {"required": [*keys]}, {"const": keys}):
        with pytest.raises(RequestError, match=r"nested|keys"):
            strictly(schema)
    for schema in (False, {"enum": []}, {"const": "\ud800"}, {"title": "x" * 2**20}):
        with pytest.raises(RequestError):
            strictly(schema)


def test_text_stays_text():
    choice = judge(choice_rule(AWKWARD, "choice"))
    assert all(map(choice, AWKWARD))
    assert not any(map(choice, ["b", "a/b", "abab"]))
    for text in AWKWARD:
        assert list(filter(judge(literal(text)), AWKWARD)) == [text]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"^\d+/\d+$", "1/2", "1/2 "), ('a/ | "b"\nc', ' "b"\nc', "b"), (r"\\", "\\", ""), ("", "", "a")],
)
def test_a_pattern_matches_the_whole_text(pattern, good, bad):
    accepts = judge(regex_rule(pattern, "regex"))
    assert accepts(good)
    assert not accepts(bad)


@pytest.mark.parametrize("pattern", ["(", "a\\", "(?=a)", r"(a)\1", "\ud800"])
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(RequestError, match="regex"):
        regex_rule(pattern, "regex")
