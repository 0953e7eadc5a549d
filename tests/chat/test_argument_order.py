"""A call's arguments may come in any order, and still meet their schema. jsonschema is the oracle."""

import json
import random
import re
from itertools import permutations
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from runtime_host.chat.formats import writing
from support.replies import NOTATIONS, Replies

pytestmark = pytest.mark.parametrize("name", NOTATIONS)
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


@pytest.fixture(autouse=True)
def unsorted(monkeypatch):
    """Gemma 4's writer sorts keys, as its template does."""
    monkeypatch.setattr(writing, "sorted", lambda keys, key: list(keys), raising=False)


def replies_for(name, parameters, strict=True, **options):
    tools = [{"name": "f", "parameters": parameters, "strict": strict}]
    return Replies(name, tools=tools, tool_choice={"name": "f"}, **options)


def takes(replies, arguments):
    text = replies.write(("f", arguments))
    if accepted := replies.accepts(text):
        assert replies.read(text) == ("", "", [("f", arguments)])
    return accepted


def reverse(value):
    if isinstance(value, dict):
        return {key: reverse(value[key]) for key in reversed(value)}
    return list(map(reverse, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("strict", [False, True])
def test_every_order_of_every_subset_is_taken_if_it_has_the_required_keys(name, strict):
    values = {"a": "x", "ab": 1, "c": "y", "d": 2}
    schema = {"properties": {"a": TEXT, "ab": WHOLE, "c": TEXT, "d": WHOLE}, "required": ["ab", "c"]}
    replies = replies_for(name, schema, strict)
    for size in range(5):
        for keys in permutations(values, size):
            assert takes(replies, {key: values[key] for key in keys}) == ({"ab", "c"} <= set(keys)), keys


@pytest.mark.parametrize("more", [False, True])
def test_a_key_cannot_come_twice(name, more):
    inner = {"properties": {"kk": WHOLE, "zz": WHOLE}, "additionalProperties": more, "type": "object"}
    replies = replies_for(name, inner | {"properties": inner["properties"] | {"o": inner}})
    for arguments in ({"kk": 1, "zz": 2}, {"o": {"kk": 1, "zz": 2}}):
        text = replies.write(("f", arguments))
        assert replies.accepts(text)
        assert not replies.accepts(text.replace("zz", "kk"))
        assert replies.accepts(text.replace("zz", "new")) == more


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str] = []
    friend: "Dog | None" = None


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    best: Cat | None = None
    beds: dict[str, Cat] = {}
    pair: tuple[int, Dog] | None = None


CAT, DOG = {"kind": "cat", "lives": 9}, {"kind": "dog", "tricks": ["sit"], "friend": {"kind": "dog", "tricks": []}}
POINT = {"type": "object", "properties": {"x": WHOLE, "y": WHOLE}, "required": ["x"]}
NAMED = {"type": "object", "properties": {"x": {"minimum": 0}, "n": TEXT}, "required": ["n"]}
ZOD_OPTIONAL = {"anyOf": [{"not": {}}, {"enum": ["x", "y"]}]}


def of(schema, *values):
    return {"type": "object", "properties": {"v": schema}, "additionalProperties": False}, [{"v": v} for v in values]


CASES = {
    "pydantic": (
        Home.model_json_schema(),
        [
            {"pets": [CAT, DOG], "best": CAT, "beds": {"one": CAT, "two": CAT}, "pair": [1, DOG]},
            {"pets": [], "best": None},
            {"pets": [CAT] * 4},
            {"pets": [{"kind": "cat", "tricks": []}]},
            {"pets": [], "beds": {"one": CAT | {"lives": 10}}},
            {"pets": [], "pair": [1]},
            {"best": CAT},
        ],
    ),
    "intersection": of({"allOf": [POINT, NAMED]}, {"x": 1, "y": 2, "n": "a"}, {"x": -1, "n": "a"}, {"x": 1, "y": 2}),
    "either-key": (
        {"properties": {"a": WHOLE, "b": WHOLE, "c": WHOLE}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1, "c": 2}, {"b": 1, "c": 2}, {"c": 1}, {}],
    ),
    "constant": of(
        {"const": {"a": [1, {"p": None, "q": "r"}], "b": True}}, {"a": [1, {"p": None, "q": "r"}], "b": True}, {}
    ),
    "not-empty": of(POINT | {"required": [], "minProperties": 1}, {"x": 1, "y": 2}, {"z": 1}, {}),
    "impossible-key": of(
        {"type": "object", "properties": {"x": WHOLE | {"enum": ["a"]}, "y": False}}, {}, {"x": 1}, {"y": 1}
    ),
    "zod-optional": of(ZOD_OPTIONAL, "x", "y", "z", {}, 1),
    "unknown-format": of({"type": "string", "format": "path", "maxLength": 4}, "/tmp", "/tmp/a"),
    "lengths": of({"type": "string", "minLength": 2, "maxLength": 2000}, "ab", "<b>\n</b>\n", "a", ""),
    "long": of({"type": ["string", "array"], "maxLength": 9000, "maxItems": 1}, "\n</b>", [1], [1, 2]),
    "one-of": of({"oneOf": [POINT, NAMED]}, {"x": 1, "y": 2}, {"n": "a", "y": 2}, {"x": 1, "n": "a"}),
    "dependent": of(POINT | {"required": [], "dependentRequired": {"x": ["y"]}}, {"x": 1, "y": 2}, {"y": 2}, {"x": 1}),
    "control": of({"const": "a\x1bb"}, "a\x1bb", "ab"),
    "numeral": of({"enum": ["7", 8]}, "7", 8, 9),
    "text-or-number": of({"anyOf": [{"type": "string", "maxLength": 4}, WHOLE | {"minimum": 10}]}, "5", 12, "seven"),
    "text-or-object": of({"anyOf": [TEXT, POINT]}, "far", {"x": 1, "y": 2}, {"y": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_nested_values_in_either_order_are_taken_just_if_they_are_valid(name, case):
    schema, instances = CASES[case]
    replies, validator = replies_for(name, schema), jsonschema.Draft202012Validator(schema)
    for arguments in instances:
        assert takes(replies, arguments) == takes(replies, reverse(arguments)) == validator.is_valid(arguments), (
            arguments
        )


@pytest.mark.parametrize("case", CASES)
def test_whatever_a_strict_grammar_allows_is_valid(name, case):
    schema, chance = CASES[case][0], random.Random(0)
    replies = replies_for(name, schema)
    keys = sorted(set(re.findall(r'"(\w+)":', json.dumps(CASES[case][1]))))
    ends = {"GEMMA": [":"], "LFM": ["=", '":'], "GLM": ['":', "</arg_key>"]}.get(name, ['"', ">"])
    words = [key + end for key in keys for end in ends]
    texts = list(filter(None, (replies.walk(chance, words) for _ in range(8))))
    assert texts
    for text in texts:
        [(_, arguments)] = replies.read(text)[2]
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("limits", [{"minLength": 3}, {"minLength": 3, "maxLength": 5000}, {"pattern": "me"}], ids=str)
def test_a_string_cannot_meet_its_limits_with_its_own_closing_tag(name, limits):
    replies = replies_for(name, {"properties": {"a": TEXT | limits, "b": TEXT}}, tokens=False)
    assert takes(replies, {"a": "some " * 9, "b": "me"})
    assert not takes(replies, {"a": "x", "b": "me"})


def test_a_loose_tool_keeps_zods_optional_to_its_choices(name):
    replies = replies_for(name, of(ZOD_OPTIONAL)[0], strict=False)
    assert [takes(replies, {"v": value}) for value in ("x", "y", "z", {}, 1)] == [True, True, False, False, False]


def test_hundreds_of_optional_keys_come_in_any_order_from_a_grammar_of_linear_size(name):
    def wide(count):
        return replies_for(name, {"properties": {f"k{n}": WHOLE for n in range(count)}, "required": [f"k{count - 1}"]})

    replies = wide(300)
    assert takes(replies, {f"k{n}": n for n in (200, 7, 299, 100, 0, 64, 63)})
    assert not takes(replies, {"k200": 1})
    assert len(replies.grammar) < 3 * len(wide(100).grammar)


def test_more_required_keys_than_bits_are_all_needed(name):
    keys = [f"k{n}" for n in range(70)]
    replies = replies_for(name, {"properties": dict.fromkeys(keys, WHOLE), "required": keys})
    assert takes(replies, dict.fromkeys(keys[51:] + keys[50::-1], 1))
    for missing in ("k0", "k60", "k69"):
        assert not takes(replies, {key: 1 for key in keys if key != missing})
