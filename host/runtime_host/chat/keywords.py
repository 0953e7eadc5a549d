"""The keywords of JSON Schema, and how to point at one."""

from typing import Any
from urllib.parse import unquote

Path = tuple[str, ...]
Place = tuple[Path, str]
"""A subschema, and one of its keywords."""
Schema = dict[str, Any]

KEYWORDS = (
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "divisibleBy"),
    *("minLength", "maxLength", "pattern", "format"),
    *("prefixItems", "items", "additionalItems", "minItems", "maxItems", "contains", "uniqueItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
    *("propertyNames", "const", "enum", "$ref", "$dynamicRef", "$recursiveRef", "extends", "allOf", "anyOf", "oneOf"),
    *("not", "disallow", "if", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
"""Those that any draft validates with, in the order that they are applied.

`then`, `else`, `minContains` and `maxContains` are read along with `if` and `contains`. All others are annotations.
"""


class Unenforceable(Exception):
    def __init__(self, place: Place, reason: str) -> None:
        self.place = path, keyword = place
        pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
        super().__init__(f'"{keyword}" at #{pointer}: {reason}')


class TooComplex(Exception):
    """The schema as a whole is past a limit."""


def steps_of(pointer: str) -> Path:
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in unquote(pointer).split("/")[1:])


def follow(node: Any, path: Path) -> Any:
    """Raises LookupError."""
    try:
        for step in path:
            node = node[int(step) if isinstance(node, list) else step]
    except (TypeError, ValueError) as error:
        raise LookupError(path) from error
    return node
