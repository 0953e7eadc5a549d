"""The keywords that llguidance lacks or gets wrong, with the jsonschema library as the judge of each value."""

import json

import pytest

from runtime_host.chat import RequestError
from runtime_host.chat.schemas import json_rule, regex_rule
from support.grammars import judge, matcher_for, random_walks, validator_for

DRAFT = {number: {"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (3, 4, 7)}
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
SHAPE = {"type": "object", "properties": {"kind": {"enum": ["disc", "box"]}, "radius": NUMBER, "width": NUMBER}}
SHAPES = [{}, {"radius": 1}, {"width": 1}, {"radius": 1, "width": 1}]
SHAPES += [{"kind": kind} | sizes for kind in ("disc", "box") for sizes in SHAPES]
LISTS = [[], ["a"], ["a", "a"], ["b", "a"], ["a", "b", "c"], ["b", "b"], ["c", "b", "a"]]
TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree", "required": ["n"]}, "n": NUMBER}}
CASES = {
    "unknown formats": ({"type": "string", "format": "byte"}, ["", "not base64", 1]),
    "overlapping oneOf": (SHAPE | {"oneOf": [{"required": ["radius"]}, {"required": ["width"]}]}, SHAPES),
    "oneOf of ranges": ({"type": "integer", "oneOf": [{"minimum": 2}, {"maximum": 4}]}, [1, 2, 4, 5]),
    "oneOf of many constants": ({"oneOf": [{"const": n, "title": "n"} for n in [*range(600), 5]]}, [4, 5, 599, 600]),
    "oneOf of many tagged objects": (
        {"type": "object", "oneOf": [{"properties": {"tag": {"const": n}}, "required": ["tag"]} for n in range(300)]},
        [{"tag": 299}, {"tag": 300}],
    ),
    "a class without quotes": (TEXT | {"pattern": r'^[^,"\\]+$'}, ["a b", 'a"b', "a\\b", "a,b"]),
    "a pattern that only listed keys match": (
        {
            "properties": {"a": {}},
            "patternProperties": {"^a$": NUMBER},
            "additionalProperties": False,
            "type": "object",
        },
        [{"a": 1}, {"a": ""}, {"b": 1}],
    ),
    "if": (
        SHAPE
        | {
            "if": {"properties": {"kind": {"const": "disc"}}},
            "then": {"required": ["radius"]},
            "else": {"required": ["width"]},
        },
        SHAPES,
    ),
    "dependencies": (DRAFT[7] | SHAPE | {"dependencies": {"radius": ["kind"], "width": False}}, SHAPES),
    "dependentSchemas": (SHAPE | {"dependentSchemas": {"radius": {"properties": {"kind": {"const": "disc"}}}}}, SHAPES),
    "not required": (SHAPE | {"not": {"required": ["radius", "width"]}}, SHAPES),
    "not enum": (TEXT | {"not": {"enum": ["", "no", "none"]}}, ["", "n", "no", "non", "none", "nones", "yes"]),
    "not pattern": (TEXT | {"not": {"pattern": "^x-|[$]"}}, ["", "x", "x-a", "a$", "ax-"]),
    "not white space": (TEXT | {"not": {"pattern": r"\s"}}, ["ab", "a b", "a\u2003b"]),
    "zod's optional": ({"anyOf": [{"not": {}}, {"enum": ["x", "y"]}]}, ["x", "y", "z", {}]),
    "counted keys": (SHAPE | {"minProperties": 1, "maxProperties": 2}, [*SHAPES, {"other": 1}]),
    "propertyNames by pattern": ({"propertyNames": {"pattern": "^[a-z]+$"}}, [{"ab": 1}, {"aB": 1}]),
    "propertyNames by list": ({"propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 2}, {"c": 1}]),
    "overlapping patterns": (
        {"patternProperties": {"^a": NUMBER, "": {"minimum": 1}}},
        [{"a": 0}, {"a": 1}, {"b": ""}],
    ),
    "unevaluatedProperties": ({"allOf": [SHAPE], "unevaluatedProperties": False}, [*SHAPES, {"other": 1}]),
    "contains": ({"type": "array", "contains": {"const": "a"}, "maxContains": 1}, LISTS),
    "uniqueItems": ({"items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 1}, LISTS),
    "recursion with siblings": (
        {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
        [{"next": {"next": {"n": 1}, "n": 2}}, {"next": {"next": {}, "n": 2}}],
    ),
    "anchors and ids": (
        {
            "$id": "urn:example:root",
            "prefixItems": [{"$ref": "#text"}, {"$ref": "urn:example:number"}],
            "$defs": {"a": TEXT | {"$anchor": "text"}, "b": NUMBER | {"$id": "urn:example:number"}},
        },
        [["a", 1], [1, 1], ["a", "a"]],
    ),
    "draft 3": (
        DRAFT[3]
        | {"properties": {"a": {"type": "any", "disallow": "null", "required": True}, "b": {"divisibleBy": 2}}},
        [{}, {"a": None}, {"a": 1, "b": 4}, {"a": 1, "b": 3}],
    ),
    "draft 4 bounds": (DRAFT[4] | {"minimum": 1, "exclusiveMinimum": True}, [1, 1.5]),
    "an open bound at zero": (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.25}, [0, 0.001, 0.2, 0.25, 0.3]),
    "look-aheads": (TEXT | {"pattern": r"^(?=.*\d)(?!00)[\w.-]{3,}$"}, ["a-1", "abc", "001"]),
    "ECMAScript's syntax": (TEXT | {"pattern": r"^\/{a}\u0041[[\W]\_$"}, ["/{a}A[_", "/{a}A-_", "/{a}Aé_"]),
    "control characters in a constant": ({"const": "a\x00b"}, ["a\x00b", "ab"]),
    "control characters in an enum": (
        {"enum": ["\x01", "\x1b[0m", "a\x7f\n"]},
        ["\x01", "\x1b[0m", "a\x7f\n", "", "a\n"],
    ),
    "control characters in a key": (
        {"properties": {"a\x00": {"const": "\x01"}}, "required": ["a\x00"], "additionalProperties": NUMBER},
        [{"a\x00": "\x01", "b": 1}, {"a": "\x01"}, {"a\x00": "\x01", "b": ""}],
    ),
    "control characters in a pattern": (TEXT | {"pattern": r"^\x1b\[$"}, ["\x1b[", "["]),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("schema", "values"), CASES.values(), ids=CASES)
def test_the_grammar_agrees_with_the_validator(schema, values, strict):
    rule, validator = json_rule(schema, strict, "schema"), validator_for(schema)
    accepts, verdicts = judge(rule), [validator.is_valid(value) for value in values]
    assert set(verdicts) == {True, False}
    assert [accepts(json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")) for value in values] == verdicts
    for text in random_walks(matcher_for(rule), 3):
        assert validator.is_valid(json.loads(text)), text


def test_a_number_is_not_allowed_to_round_to_an_exclusive_bound():
    accepts = judge(json_rule({"type": "number", "exclusiveMaximum": 1}, True, "schema"))
    assert accepts("0.99")
    assert not accepts("0." + "9" * 20)


def test_escapes_give_no_second_spelling_of_a_listed_key():
    accepts = judge(json_rule({"properties": {"a": {"const": "\x00"}}}, True, "schema"))
    assert accepts(r'{"a": "\u0000", "b": 1}')
    assert not accepts(r'{"\u0061": 1}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"items": TEXT, "uniqueItems": True, "not": {"maxItems": 1}}, ["a", "a"], ["a"]),
        ({"oneOf": [{"type": "integer"}, NUMBER]}, 1.5, "a"),
        ({"anyOf": [{"type": "null"}, {"type": "string", "pattern": "a(?=b)", "maxLength": 1}]}, "x", "xy"),
        ({"type": "object", "patternProperties": {"(?<=a)b": TEXT}, "properties": {"n": NUMBER}}, {"n": 1}, {"n": ""}),
    ],
)
def test_a_loose_schema_loses_only_what_a_strict_one_is_refused_for(schema, good, bad):
    with pytest.raises(RequestError):
        json_rule(schema, True, "schema")
    accepts = judge(json_rule(schema, False, "schema"))
    assert accepts(json.dumps(good))
    assert not accepts(json.dumps(bad))


def test_a_schema_that_negates_itself_is_answered():
    schema = {"not": {"properties": {"c": {"$ref": "#"}}, "dependentRequired": {"a": ["a"]}}}
    assert not judge(json_rule(schema, False, "schema"))("1")


@pytest.mark.parametrize(
    "pattern", ["a{100000000}", "x|y(a{1000}?b){1000,}", "(é{30000})?", "a{15000}(b{6000}|c{7000})"]
)
def test_a_pattern_that_requires_an_enormous_run_is_refused_before_the_reply(pattern):
    with pytest.raises(RequestError, match="requires a run of over 20000"):
        regex_rule(pattern, "regex")
    for schema in (TEXT | {"pattern": f"^({pattern})$"}, {"patternProperties": {pattern: NUMBER}}):
        with pytest.raises(RequestError, match=r'"pattern\w*" at #: it requires a run'):
            json_rule(schema, True, "schema")
    assert judge(json_rule(TEXT | {"pattern": pattern}, False, "schema"))('"z"')


@pytest.mark.parametrize("pattern", ["a{1,100000000}", "(b{15000})?a(c{15000})*", "b{15000}|c{15000}|a", r"a|\{99999}"])
def test_a_pattern_may_allow_more_than_it_may_require(pattern):
    assert judge(json_rule(TEXT | {"pattern": f"^({pattern})$"}, True, "schema"))('"a"')


def test_a_pattern_takes_a_minimum_length_up_to_the_limit():
    schema = TEXT | {"pattern": "^a*$", "minLength": 20_000}
    matcher = matcher_for(json_rule(schema, True, "schema"))
    assert matcher.compute_ff_bytes() == b'"' + b"a" * 20_000
    with pytest.raises(RequestError, match='"minLength" at #'):
        json_rule(schema | {"minLength": 20_001}, True, "schema")


def test_an_unclosed_class_in_a_comment_does_not_take_exponential_time():
    with pytest.raises(RequestError, match="character class"):
        json_rule(TEXT | {"pattern": "(?x)a#[^" + r"\d" * 200}, True, "schema")
