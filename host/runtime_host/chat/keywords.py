"""Rewrites a JSON schema of any draft into the keywords that llguidance enforces, so that it can overlook none."""

from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Path = tuple[str, ...]
Place = tuple[Path, str]
"""A subschema, and one of its keywords."""
Schema = dict[str, Any]

KEYWORDS = (
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("prefixItems", "items", "additionalItems", "minItems", "maxItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
    *("const", "enum", "$ref", "allOf", "anyOf", "oneOf"),
)
"""Those that can be enforced, in the order that they are taken. Any in neither list is an annotation."""
UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("extends", "disallow", "divisibleBy"),
)
REST_OF = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
    "additionalItems": ("items",),
}
"""Each applies to what the others leave, so it would forbid too much without them."""
TYPES = ["null", "boolean", "number", "string", "array", "object"]
DEEPEST, MOST_KEYS = 64, 5000
"""llguidance recurses on nesting, references and an object's keys, and a stack overflow would end the process."""
MOST_ITEMS = 4096
"""Each counted item is a rule of its own."""
EXACT = 2**53 - 1
"""llguidance reads numbers as doubles."""
NUMBER_FORMATS: dict[str, Schema] = {
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -EXACT, "maximum": EXACT},
    "float": {},
    "double": {},
}
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_REAL_DAY = f"^(.{{5}}(1|0[^2]|02-([01]|2[^9]))|{_LEAP_YEAR})"
"""llguidance's dates allow 29 February in any year."""
_VARIABLE = r"\w+(\.\w+)*(\*|:[1-9][0-9]{0,3})?"
FORMATS: dict[str, Schema] = {
    **{name: {"format": name, "pattern": _REAL_DAY} for name in ("date-time", "date")},
    **{name: {"format": name} for name in ("time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")},
    "uri-template": {
        "pattern": rf"^([!#$&(-;=?-\[\]_a-z~]|%[0-9A-F]{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*$"
    },
}


class Unenforceable(Exception):
    def __init__(self, place: Place, reason: str) -> None:
        path, keyword = place
        pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
        super().__init__(f'"{keyword.strip()}" at #{pointer}: {reason}')


class Rewrite:
    """A strict one may allow less than the original, never more. A loose one leaves out what a strict one refuses."""

    def __init__(self, root: Any, strict: bool, omitted: Container[Place]) -> None:
        self._root, self._strict, self._omitted = root, strict, omitted
        self._names: dict[Path, str] = {}
        self._definitions: Schema = {}
        self._keys: set[str] = set()
        self._heights: dict[Path, int] = {}
        self._depth = self._deepest = 0
        self.places: list[Place] = []
        """The keywords that were kept. Each comes before those inside it, but for `oneOf`, which depends on them."""
        top = self._subschema(root, ())
        self.schema = top if isinstance(top, dict) else {"allOf": [top]}
        if self._definitions:
            self.schema["$defs"] = self._definitions

    def _subschema(self, node: Any, path: Path) -> Any:
        if not isinstance(node, dict):
            return node  # llguidance refuses all but true and false.
        self._depth += 1
        out: Schema = {}
        lost: set[str] = set()
        for keyword in filter(node.__contains__, (*UNSUPPORTED, *KEYWORDS)):
            place, count = (path, keyword), len(self.places)
            try:
                if place in self._omitted or lost.intersection(REST_OF.get(keyword, ())):
                    lost.add(keyword)
                    continue
                self.places.append(place)
                for name, value in self._keyword(node, place).items():
                    if name in out:
                        out.setdefault("allOf", []).extend(value if name == "allOf" else [{name: value}])
                    else:
                        out[name] = value
            except Unenforceable:
                if self._strict:
                    raise
                lost.add(keyword)
                del self.places[count:]
        self._depth -= 1
        return out

    def _keyword(self, node: Schema, place: Place) -> Schema:
        """What takes a keyword's place."""
        path, keyword = place
        value, inside = node[keyword], (*path, keyword)
        self._reach(self._depth, place)
        if keyword in ("properties", "required", "const", "enum"):
            keys = (_keys(value) if keyword in ("const", "enum") else _names(value)) - self._keys
            if len(self._keys) + len(keys) > MOST_KEYS:
                raise Unenforceable(place, f"the schema has over {MOST_KEYS} different keys")
            self._keys |= keys
        match keyword, value:
            case ("uniqueItems", False) | ("propertyNames" | "unevaluatedItems" | "unevaluatedProperties", True):
                return {}
            case "propertyNames", {"type": "string"} if len(value) == 1:
                return {}
            case _ if keyword in UNSUPPORTED:
                raise Unenforceable(place, "this keyword is not supported")
            case "$ref", str():
                return {keyword: self._reference(value, place)}
            case "properties" | "patternProperties", dict():
                return {keyword: {name: self._subschema(each, (*inside, name)) for name, each in value.items()}}
            case "prefixItems" | "items" | "allOf" | "anyOf" | "oneOf", list():
                parts = [self._subschema(each, (*inside, str(index))) for index, each in enumerate(value)]
                if keyword == "oneOf":
                    return self._one_of(parts, path)
                return {"prefixItems" if keyword == "items" else keyword: parts}
            case "items" | "additionalProperties", _:
                return {keyword: self._subschema(value, inside)}
            case "additionalItems", _:
                return {"items": self._subschema(value, inside)} if isinstance(node.get("items"), list) else {}
            case "format", str():
                return self._format(value, node.get("type"), place)
            case "required", bool():
                raise Unenforceable(place, "it must be a list of names")
            case "type", str() if node.get("nullable") is True and not self._strict:
                return {keyword: [value, "null"]}
            case "minimum" | "exclusiveMinimum", int() | float() if value < -EXACT and self._strict:
                return {"minimum": -EXACT}
            case "maximum" | "exclusiveMaximum", int() | float() if value > EXACT and self._strict:
                return {"maximum": EXACT}
            case "maxItems", int() if value > MOST_ITEMS:
                return {keyword: MOST_ITEMS} if self._strict else {}
            case "minItems" | "minProperties" | "maxProperties", int() if value > MOST_ITEMS:
                raise Unenforceable(place, f"it is over {MOST_ITEMS}")
            case "minProperties", int() if value > 1 + len(_names(node.get("required"))):
                raise Unenforceable(place, "a grammar cannot tell repeated keys apart")
            case _ if any(isinstance(part, int | float) and not abs(part) <= EXACT for part in _parts(value)):
                raise Unenforceable(place, f"numbers must be within ±{EXACT}")
        return {keyword: value}

    def _format(self, name: str, types: Any, place: Place) -> Schema:
        if name in NUMBER_FORMATS and types != "string" and self._strict:
            return NUMBER_FORMATS[name]
        if name not in FORMATS:
            raise Unenforceable(place, f"{name} is not one of {', '.join(FORMATS)}")
        return FORMATS[name]

    def _one_of(self, parts: list[Any], path: Path) -> Schema:
        """llguidance takes it only where it can prove that no value matches two of the parts."""
        place = path, "oneOf "  # A second place, for what it asks beyond `anyOf`.
        if not self._strict or place in self._omitted:
            return {"anyOf": parts}
        self.places.append(place)
        # It looks behind a reference only when it has a sibling keyword to merge.
        return {"oneOf": [{"type": TYPES, **part} if _refers(part) else part for part in parts]}

    def _reference(self, reference: str, place: Place) -> str:
        node, target = self._resolve(reference, place)
        if target not in self._names:
            name = self._names[target] = str(len(self._names))
            outer, self._deepest = self._deepest, self._depth
            self._definitions[name] = self._subschema(node, target)
            self._heights[target], self._deepest = self._deepest - self._depth, outer
        self._reach(self._depth + self._heights.get(target, 0), place)
        return f"#/$defs/{self._names[target]}"

    def _reach(self, depth: int, place: Place) -> None:
        if depth > DEEPEST:
            raise Unenforceable(place, f"it is nested over {DEEPEST} deep")
        self._deepest = max(self._deepest, depth)

    def _resolve(self, reference: str, place: Place) -> tuple[Any, Path]:
        """A pointer is followed from the nearest subschema that has an `$id` and such a part, or else from the root."""
        document, _, pointer = reference.partition("#")
        own = str(self._root.get("$id", self._root.get("id"))).removesuffix("#")
        if document not in ("", own) or pointer[:1] not in ("", "/"):
            raise Unenforceable(place, "only JSON pointers within the schema are followed")
        steps = steps_of(pointer)
        for length in range(0 if document else len(place[0]), -1, -1):
            base = place[0][:length]
            name = scope.get("$id") if isinstance(scope := follow(self._root, base), dict) else None
            if not base or (isinstance(name, str) and not name.startswith("#")):
                with suppress(LookupError):
                    return follow(self._root, base + steps), base + steps
        raise Unenforceable(place, f"there is nothing at {reference}")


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


def _refers(schema: Any) -> bool:
    return isinstance(schema, dict) and "$ref" in schema


def _names(value: Any) -> set[str]:
    return set(map(str, value)) if isinstance(value, dict | list) else set()


def _keys(value: Any) -> set[str]:
    return {key for part in _parts(value) if isinstance(part, dict) for key in part}


def _parts(value: Any) -> Iterator[Any]:
    """A JSON value, and all the values within it."""
    yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(inner)
