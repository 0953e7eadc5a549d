"""Random schemas, whose grammars are judged by the jsonschema library on listed values and on random walks."""

import json
import random

import pytest

from runtime_host.chat import RequestError
from runtime_host.chat.schemas import json_rule
from support.grammars import judge, matcher_for, random_walks, validator_for

SCALARS = [None, True, False, 0, 1, 2, -1, 1.5, 0.25, "", "a", "ab", "b", "a\x00", 'a"']
VALUES = [
    *SCALARS,
    *([], [1], ["a"], [1, 1], [1, "a"], ["a", "b"], [[]], [None, 2, 2]),
    *({}, {"a": 1}, {"a": "a"}, {"b": None}, {"a": 1, "b": "b"}, {"a": {"a": 1}}, {"c": 1}, {"a": [1], "c": "a"}),
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b", "^[ab]+$", "^(?!a)", "^.$", r"^\S*$", '^[^"]*$']


def random_schema(rng, depth):
    def child():
        return rng.choice([True, False]) if rng.random() < 0.1 else random_schema(rng, depth - 1)

    def children():
        return [child() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    def count():
        return rng.randint(0, 2)

    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 2)),
        "enum": lambda: rng.sample(VALUES, 4),
        "const": lambda: rng.choice(VALUES),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": names,
        "uniqueItems": lambda: True,
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "dependentRequired": lambda: {"a": names()},
        **dict.fromkeys(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: rng.choice(SCALARS[3:9])
        ),
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), count),
    }
    if depth:
        makers |= dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), children)
        makers |= dict.fromkeys(("not", "items", "contains", "additionalProperties", "propertyNames"), child)
        makers |= dict.fromkeys(("if", "unevaluatedProperties", "unevaluatedItems"), child)
        makers["properties"] = lambda: {name: rng.choice([child(), child(), {"$ref": "#"}]) for name in names()}
        makers["patternProperties"] = lambda: {rng.choice(["^a", "b", "c?"]): child()}
        makers["dependentSchemas"] = lambda: {"b": child()}
    weights = [4 if name in ("type", "properties", "oneOf", "not", "if", "required") else 1 for name in makers]
    schema = {name: makers[name]() for name in rng.choices(list(makers), weights, k=rng.randint(1, 3))}
    if "if" in schema:
        schema |= {"then": child(), "else": child()}
    if "contains" in schema and rng.random() < 0.5:
        schema |= {"minContains": count(), "maxContains": count()}
    return schema


@pytest.mark.parametrize("seed", range(3))
def test_a_strict_grammar_allows_only_valid_values_and_most_of_them(seed):
    rng, accepted, kept = random.Random(seed), 0, []
    for _ in range(50):
        schema = random_schema(rng, 2)
        loose, validator = json_rule(schema, False, "schema"), validator_for(schema)
        try:
            rule = json_rule(schema, True, "schema")
        except RequestError:
            continue
        assert loose == rule
        accepted, accepts = accepted + 1, judge(rule)
        for value in VALUES:
            allowed, valid = accepts(json.dumps(value)), validator.is_valid(value)
            assert valid or not allowed, (schema, value)
            kept += [allowed] * valid
        for text in random_walks(matcher_for(rule), 1):
            assert validator.is_valid(json.loads(text)), (schema, text)
    assert accepted >= 30
    assert sum(kept) >= 0.9 * len(kept)
