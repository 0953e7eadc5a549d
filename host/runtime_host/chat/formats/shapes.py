"""What a tool's JSON schema says of its values, with references and unions taken apart."""

import json
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from ..checked import RequestError
from ..keywords import Schema, follow, steps_of
from ..request import Tool
from ..schemas import json_rule

KINDS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
ANY_KIND = frozenset(KINDS.values())
CONTAINERS = frozenset({"array", "object"})
OPTIONS = "x-guidance"
"""Where a root schema holds llguidance's options for JSON."""
COMBINING = ("$ref", "allOf", "anyOf")
WIDENING = {*COMBINING, "patternProperties", "minProperties", "additionalProperties", "unevaluatedProperties"}
WIDENING |= {"oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"}
"""Keywords that may admit, or need, properties besides the declared ones."""
NUMBER_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": lambda number, bound: number >= bound,
    "maximum": lambda number, bound: number <= bound,
    "exclusiveMinimum": lambda number, bound: number > bound,
    "exclusiveMaximum": lambda number, bound: number < bound,
    "multipleOf": lambda number, step: step == 0 or Fraction(str(number)) % Fraction(str(step)) == 0,
}
MAX_SUBSCHEMAS = 20_000
"""Unions multiply inside `allOf`, so the subschemas that are visited for one value are counted."""


class TooComplex(Exception):
    """The schema cannot be taken apart within our limits. The message says which."""


def arguments_schema(tool: Tool) -> Schema:
    """An object's schema, well formed and in just the keywords that a grammar enforces.

    A tool that declares its parameters takes no others, unless it says so.
    """
    schema = {**(tool.parameters or {"properties": {}}), "type": "object"}
    declared, required = schema.get("properties"), schema.get("required")
    needed = required if isinstance(required, list) else []
    if isinstance(declared, dict) and WIDENING.isdisjoint(schema) and all(str(name) in declared for name in needed):
        schema["additionalProperties"] = False
    try:
        given = (tool.parameters or {}).get("type", "object")
        if tool.strict and "object" not in (given if isinstance(given, list) else [given]):
            raise RequestError("the type of its parameters must be object.")
        enforced: Schema = json.loads(json_rule(schema, tool.strict, "tools").removeprefix("%json "))
    except RequestError as error:
        raise RequestError(f"The tool {tool.name}: {error}", "tools", error.code) from None
    return enforced | {"type": "object"}


def kinds_of(value: object) -> set[str]:
    return {"integer", "number"} if type(value) is int else {KINDS[type(value)]}


class Shape:
    """The values that meet all of `parts`, which are schemas with no reference or union at their top."""

    def __init__(self, parts: Sequence[Schema]) -> None:
        self.parts = parts

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def has(self, keywords: Iterable[str]) -> bool:
        return any(map(self.values, keywords))

    @cached_property
    def constants(self) -> list[Any] | None:
        """The values that `const` and `enum` leave, or None if it has neither keyword."""
        listings = [*([value] for value in self.values("const")), *self.values("enum")]
        if not listings:
            return None
        others = [{_identity(value) for value in listing} for listing in listings[1:]]
        return [value for value in listings[0] if all(_identity(value) in other for other in others)]

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The JSON types that it may have. Where "number" is one, so is "integer"."""
        kinds = ANY_KIND
        for named in self.values("type"):
            names = {named} if isinstance(named, str) else set(named)
            kinds &= names | {"integer"} if "number" in names else names
        if self.constants is not None:
            whole = (int(value) if type(value) is float and value.is_integer() else value for value in self.constants)
            kinds &= {kind for value in whole for kind in kinds_of(value)}
        return kinds

    def admits(self, value: object) -> bool:
        """Exact for numbers, booleans and null. Of other values it checks only the type and the constants."""
        if self.kinds.isdisjoint(kinds_of(value)):
            return False
        if self.constants is not None and _identity(value) not in map(_identity, self.constants):
            return False
        tests = NUMBER_TESTS.items() if "number" in kinds_of(value) else ()
        return all(test(value, bound) for keyword, test in tests for bound in self.values(keyword))

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.values("required") for key in keys)

    @cached_property
    def keys(self) -> list[str]:
        """The declared and the required ones."""
        return list(dict.fromkeys(key for keys in [*self.values("properties"), self.required] for key in keys))

    def member(self, key: str | None) -> list[object]:
        """The schemas of a property, or for None, of the undeclared ones. `patternProperties` is not applied."""
        return [
            part.get("properties", {}).get(key, "patternProperties" in part or part.get("additionalProperties", True))
            for part in self.parts
        ]

    def item(self, index: int) -> list[object]:
        return [
            prefix[index] if index < len(prefix := part.get("prefixItems", [])) else part.get("items", True)
            for part in self.parts
        ]

    def pinned(self, value: dict[str, Any] | list[Any]) -> "Shape":
        """Narrowed to one of its constants, which is spelt as a schema so that its keys too may come in any order."""
        if isinstance(value, dict):
            members = {key: {"const": inner} for key, inner in value.items()}
            own: Schema = {"properties": members, "required": list(value), "additionalProperties": False}
        else:
            own = {"prefixItems": [{"const": inner} for inner in value], "minItems": len(value), "items": False}
        return Shape([own, *(_without(part, ("const", "enum")) for part in self.parts)])


def alternatives(schemas: Iterable[object], root: Schema) -> list[Shape]:
    """Shapes, one of which a value has if and only if it meets all of `schemas`. They are parts of `root`.

    `root` is an `arguments_schema`, so it has no `oneOf`, `not` or `if`.
    """
    visits = 0

    def all_of(nodes: Iterable[object], open_references: frozenset[str]) -> list[list[Schema]]:
        products: list[list[Schema]] = [[]]
        for node in nodes:
            options = expand(node, open_references)
            count(len(products) * len(options))
            products = [have + [new for new in more if new not in have] for have in products for more in options]
        return products

    def expand(node: object, open_references: frozenset[str]) -> list[list[Schema]]:
        count(1)
        if not isinstance(node, dict):
            return [[]] if node else []
        own = _without(node, (*COMBINING, "$defs", OPTIONS))
        if node.keys().isdisjoint(COMBINING):
            return [[own] if own else []]
        if (reference := node.get("$ref")) in open_references:
            return []
        if node.keys() == {"anyOf"}:
            return [option for branch in node["anyOf"] for option in expand(branch, open_references)]
        inner = [own, *node.get("allOf", ()), {"anyOf": node.get("anyOf", [True])}]
        if reference:
            return all_of([*inner, follow(root, steps_of(reference[1:]))], open_references | {reference})
        return all_of(inner, open_references)

    def count(more: int) -> None:
        nonlocal visits
        if (visits := visits + more) > MAX_SUBSCHEMAS:
            raise TooComplex(f"its unions make over {MAX_SUBSCHEMAS} subschemas for one value")

    return [shape for shape in map(Shape, all_of(schemas, frozenset())) if shape.kinds]


def _without(schema: Schema, keywords: Sequence[str]) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _identity(value: object) -> object:
    """Equal for equal JSON values. In Python, True equals 1, and lists cannot be hashed."""
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)
