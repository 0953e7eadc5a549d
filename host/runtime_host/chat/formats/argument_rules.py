"""Hold a call's arguments to its tool's schema, in each notation."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from ..checked import RequestError
from ..keywords import KEYWORDS, Schema
from ..request import Tool
from ..schemas import choice_rule, json_rule, literal, regex_rule
from .catalogue import END_PARAMETER, PARAMETER, QUOTE, Calls, Notation
from .lark import ANY, Lark, either
from .shapes import NOTES, alternatives, arguments_schema, constants, kinds, kinds_of, member, part, standalone

UNENFORCED = {"$ref", "allOf", "format", "prefixItems", "patternProperties", "minProperties", "maxProperties"}
"""Keywords that we enforce only in JSON text. A `$ref` is left only if it could not be followed."""
REGEX_WORD = re.compile(r"\\.|\[(?:\\.|[^\]])+\]|.", re.DOTALL)
ANCHORS = {"^", r"\A"}, {"$", r"\z"}
WORDS = {True: '("true" | "True")', False: '("false" | "False")', None: '("null" | "None")'}
BARE_KEY = r"/[^:,{}\[\]<>\x00-\x20]{1,256}/"


def argument_rule(lark: Lark, calls: Calls, tool: Tool) -> str:
    """From the end of a call's head to the end of the call."""
    schema = arguments_schema(tool)
    try:
        if tool.strict and "object" not in kinds(tool.parameters or {}):
            raise RequestError("the type of its parameters must be object.")
        if calls.notation is Notation.JSON:
            own_id = f'({lark.text(calls.before_id)} /[a-zA-Z0-9]{{9}}"/)?' if calls.before_id else ""
            return f"{lark.rule(json_rule(schema, tool.strict, 'tools'))} {own_id} {lark.text(calls.close)}"
        if tool.strict:
            json_rule(schema, True, "tools")
        if calls.notation is Notation.XML:
            return f'"<" {_Xml(lark, schema, tool.strict).arguments()} {lark.text(calls.close.removeprefix("<"))}'
        return f"{_Quoted(lark, schema, tool.strict).value(schema)} {lark.text(calls.close)}"
    except RecursionError:
        raise RequestError(f"The schema of the tool {tool.name} is nested too deeply.", "tools") from None
    except RequestError as error:
        raise RequestError(f"The tool {tool.name}: {error}", "tools", error.code) from None


class _Rules:
    """What the notations share. Without `strict`, they keep to types, constants and properties."""

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        self.lark, self.root, self.strict = lark, root, strict

    def refuse(self, keywords: Iterable[str]) -> None:
        if self.strict and (keyword := min(keywords, default=None)):
            raise RequestError(f"{keyword} cannot be enforced in this model's format of calls. Leave it or strict out.")

    def check(self, schema: Schema) -> None:
        self.refuse(UNENFORCED & schema.keys())

    def json(self, schema: Schema, kind: str) -> str:
        if kind == "null":
            return WORDS[None]
        if kind == "boolean":
            return either(WORDS[truth] for truth in (True, False) if truth in (constants(schema) or [truth]))
        return self.lark.rule(json_rule(standalone(schema | {"type": kind}, self.root), self.strict, "tools"))

    def letters(self, schema: Schema) -> str:
        """A terminal for what a string may hold."""
        self.check(schema)
        choices = [value for value in constants(schema) if isinstance(value, str)]
        limits = [choice_rule(choices, "tools")] if choices else []
        if self.strict and schema.keys() & {"minLength", "maxLength"}:
            limits.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if self.strict and (pattern := part(schema, "pattern", str)):
            # An anchor in any one branch closes that side for all, which can only allow less.
            before, after = (ANY if side.isdisjoint(REGEX_WORD.findall(pattern)) else "" for side in ANCHORS)
            limits.append(f"({before} {regex_rule(pattern, 'tools')} {after})")
        return f"({' & '.join(limits)})" if limits else ANY

    def members(self, schema: Schema, entry: Callable[[str, object], str], keys: Callable[..., list[str]]) -> list[str]:
        """A rule for each property, with a `?` if it may be left out."""
        self.check(schema)
        required = [key for key in part(schema, "required", list) if isinstance(key, str)]
        names = keys(dict.fromkeys([*part(schema, "properties", dict), *required]))
        return [
            self.lark.rule(entry(key, member(schema, key))) + ("" if key in required else "?")
            for key in names
            if member(schema, key) is not False
        ]

    def other_key(self, schema: Schema) -> str | None:
        """A terminal for the keys that an object may have besides its declared ones."""
        declared = part(schema, "properties", dict)
        if schema.get("additionalProperties", not declared) is False:
            return None
        return f"({BARE_KEY} & ~({choice_rule(list(declared), 'tools')}))" if declared else BARE_KEY


class _Xml(_Rules):
    """A string ends only where a tag follows its closing tag. So each value's rule takes that next tag's `<`."""

    def arguments(self) -> str:
        return either(map(self._object, alternatives(self.root, self.root)))

    def _object(self, schema: Schema) -> str:
        entries = self.members(schema, lambda key, value: self._entry(literal(key), value), list)
        if any(">" in key or "\n" in key or not key for key in part(schema, "properties", dict)):
            raise RequestError("this model's format of calls cannot name a parameter with a > or a line break.")
        if key := self.other_key(schema):
            entries.append(f"({self._entry(key, schema.get('additionalProperties'))})*")
        return self.lark.rule(" ".join(entries))

    def _entry(self, key: str, schema: object) -> str:
        tag = " ".join([literal(PARAMETER.removeprefix("<")), key, literal(">\n")])
        return f"{self.lark.terminal(tag)} {self._value(schema)}"

    def _value(self, schema: object) -> str:
        end, options = END_PARAMETER + "<", alternatives(schema, self.root)
        strings = [self.letters(option) for option in options if "string" in kinds(option)]
        others = [(option, kind) for option in options for kind in sorted(kinds(option) - {"string"})]
        if ANY in strings:  # Any text will do, so the other kinds cannot be held to more than their type.
            self.refuse("anyOf" for option, _ in others if option.keys() - NOTES - {"type"})
            return self.lark.through(end)
        closing = literal("\n" + end)
        bodies = [self.lark.through("\n" + end, letters) for letters in strings]
        return either([*bodies, *(f"{self.json(option, kind)} {closing}" for option, kind in others)])


class _Quoted(_Rules):
    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        super().__init__(lark, root, strict)
        self._values: dict[str, str] = {}

    def value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._values:
            self._values[key] = self.lark.reserve()
            self.lark.define(self._values[key], " | ".join(map(self._option, alternatives(schema, self.root))))
        return self._values[key]

    def _option(self, schema: Schema) -> str:
        return either(self._kind(schema, kind) for kind in sorted(kinds(schema)))

    def _kind(self, schema: Schema, kind: str) -> str:
        if kind == "string":
            return f"{self.lark.text(QUOTE)} {self.lark.through(QUOTE, self.letters(schema))}"
        if kind in ("array", "object") and (values := [each for each in constants(schema) if kind in kinds_of(each)]):
            self.refuse((schema.keys() & KEYWORDS) - {"type", "const", "enum"})
            return either(map(self._constant, values))
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        return self.json(schema, kind)

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            entries = (f"{self._key(key)} {self._constant(value[key])}" for key in sorted(value, key=str.lower))
            return '"{" ' + ' "," '.join(entries) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, str):
            return f"{self.lark.text(QUOTE)} {literal(value)} {self.lark.text(QUOTE)}"
        return WORDS[value] if value is None or isinstance(value, bool) else literal(json.dumps(value))

    def _key(self, key: str) -> str:
        bare = key and key == key.strip() and set(key).isdisjoint(":,{}[]")
        return literal(key + ":") if bare else f'{self._constant(key)} ":"'

    def _array(self, schema: Schema) -> str:
        self.check(schema)
        self.refuse(["items"] if part(schema, "items", list) else [])
        least, most = (schema.get("minItems", 0), schema.get("maxItems")) if self.strict else (0, None)
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self.value(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        """Keys are sorted, as the template writes them."""
        entries = self.members(
            schema,
            lambda key, value: f"{self._key(key)} {self.value(value)}",
            lambda keys: sorted(keys, key=str.lower),
        )
        first = rest = self.lark.rule("")  # The entries from here on: if none has come yet, and if one has.
        if key := self.other_key(schema):
            tag = self.lark.terminal(f'{key} ":"')
            other = f"{tag} {self.value(schema.get('additionalProperties'))}"
            rest = self.lark.rule(f'("," {other})*')
            first = self.lark.rule(f"({other} {rest})?")
        for entry in reversed(entries):
            name, optional, _ = entry.partition("?")
            first = self.lark.rule(f"{name} {rest}" + (f" | {first}" if optional else ""))
            rest = self.lark.rule(f'("," {name}){optional} {rest}')
        return f'"{{" {first} "}}"'
