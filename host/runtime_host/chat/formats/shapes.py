"""What a tool's JSON schema says of its values. The schema may be malformed anywhere."""

import json
from contextlib import suppress
from typing import Any

from ..keywords import Schema, follow, steps_of
from ..request import Tool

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
NOTES = {"title", "description", "default", "examples", "$defs", "definitions"}
WIDENING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "additionalProperties"}
"""Keywords that may admit, or need, properties besides the declared ones."""


def part(schema: object, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is absent or of another kind."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def arguments_schema(tool: Tool) -> Schema:
    """Always an object's. A tool that declares its parameters takes no others, unless it says so."""
    schema = {**(tool.parameters or {"properties": {}}), "type": "object"}
    declared = all(name in [*part(schema, "properties", dict)] for name in part(schema, "required", list))
    if "properties" in schema and declared and WIDENING.isdisjoint(schema):
        schema["additionalProperties"] = False
    return schema


def target(reference: str, root: Schema) -> object:
    """What a `$ref` names, or None if it is not a path in `root`."""
    with suppress(LookupError):
        return follow(root, steps_of(reference[1:])) if reference[:2] in ("#", "#/") else None
    return None


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas without references or unions, one of which each instance meets. Keywords beside a union stay in force."""
    found, seen = [], set()
    pending: list[tuple[object, Schema]] = [(schema, {})]
    while pending:
        node, outer = pending.pop()
        if node is False or id(node) in seen:
            continue
        own = dict(node) if isinstance(node, dict) else {}
        seen.add(id(node))
        if (referred := target(part(own, "$ref", str), root)) is not None:
            keyword, inner = "$ref", [referred]
        else:
            keyword = next((union for union in ("anyOf", "oneOf") if part(own, union, list)), "allOf")
            inner = part(own, keyword, list)
        if inner and (keyword != "allOf" or len(inner) == 1):
            del own[keyword]
            pending += [(each, _both(own, outer)) for each in reversed(inner)]
        else:
            found.append(_both(own, outer))
    return found or [{}]


def _both(inner: Schema, outer: Schema) -> Schema:
    """Where they disagree the outer one wins, and an `allOf` keeps the other's claim."""
    rest = {
        keyword: inner[keyword] for keyword in (inner.keys() & outer.keys()) - NOTES if inner[keyword] != outer[keyword]
    }
    return inner | outer | ({"allOf": [rest]} if rest else {})


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with all that its references need."""

    def rebase(node: Schema) -> Schema:
        reference = part(node, "$ref", str)
        return node | {"$ref": "#/$defs/root" + reference[1:]} if reference.startswith("#") else node

    if '"$ref"' not in json.dumps(schema):
        return schema
    inner = {keyword: value for keyword, value in root.items() if keyword not in ("$id", "$schema")}
    rebased: Schema = json.loads(json.dumps(schema | {"$defs": {"root": inner}}), object_hook=rebase)
    return rebased


def constants(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else part(schema, "enum", list)
    return [value for value in values if not _named_kinds(schema).isdisjoint(kinds_of(value))]


def kinds_of(value: object) -> set[str]:
    return {"integer", "number"} if type(value) is int else {KINDS[type(value)]}


def _named_kinds(schema: Schema) -> frozenset[str]:
    named = part(schema, "type", list) or [schema.get("type")]
    return frozenset(kind for kind in ANY_KIND if kind in named) or ANY_KIND


def kinds(*schemas: Schema) -> frozenset[str]:
    """The JSON types that any of these alternatives admits."""
    found: set[str] = set()
    for schema in schemas:
        found.update([KINDS[type(value)] for value in constants(schema)] or _named_kinds(schema))
    return frozenset(found)


def member(schema: Schema, key: str) -> object:
    return part(schema, "properties", dict).get(key, schema.get("additionalProperties"))
