"""Read a call's arguments in each notation, and write them as JSON text while they arrive."""

import json
from contextlib import suppress

import regex
from pydantic_core import from_json

from ..keywords import Schema
from .catalogue import END_FUNCTION, END_PARAMETER, PARAMETER, QUOTE, SPACE, Calls, Notation, exactly, loosely
from .markers import Markers
from .reader import Reader, Reading, Sink
from .shapes import ANY_KIND, alternatives, kinds, kinds_of, member

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print these, so models have learnt them."""
NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}

SIGN, STRING_END = regex.compile(r'["{}\[\]]'), regex.compile(r'"|\\.', regex.DOTALL)
VISIBLE, NEWLINE, COLON = regex.compile(r"\S"), regex.compile("\n"), regex.compile(":")
WORD_END, BRACKET = regex.compile(r"[,}\]]"), regex.compile(SPACE + r"([{\[])")
KEY = regex.compile(loosely(PARAMETER) + "([^>\n]{1,1024})>")
VALUE_END = regex.compile(f"\n?{exactly(END_PARAMETER)}(?={exactly(PARAMETER)}|{exactly(END_FUNCTION)})")
NULL = regex.compile(f"(?:None|null){VALUE_END.pattern}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def converted(text: str, allowed: frozenset[str]) -> str:
    """Bare text as JSON: a value of an allowed kind if it spells one, else the very same string."""
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError):
        if kinds_of(from_json(word, allow_inf_nan=False)) & (allowed - {"string"}):
            return word
    return quoted(text)


class Arguments:
    def __init__(self, calls: Calls, markers: Markers, reader: Reader, sink: Sink) -> None:
        self._reader, self._spell, self._sink = reader, markers.spell, sink
        self._notation = calls.notation
        self._quote = regex.compile(exactly(markers.mark(QUOTE)))
        self._lead = regex.compile(rf"(?P<quote>{self._quote.pattern})|[{{}}\[\],]")

    def read(self, schema: Schema) -> Reading[None]:
        """From just after the opening brace, in the notations that have one."""
        if self._notation is Notation.XML:
            return self._xml(schema)
        return self._json("{") if self._notation is Notation.JSON else self._quoted()

    def _copy(self, text: str) -> None:
        self._sink(self._spell(text))

    def _json(self, bracket: str) -> Reading[None]:
        self._sink(bracket)
        depth = 1
        while depth:
            sign = (yield from self._reader.past(SIGN, self._copy))[0]
            self._sink(sign)
            depth += NESTING.get(sign, 0)
            inside = sign == '"'
            while inside:
                end = (yield from self._reader.past(STRING_END, self._copy))[0]
                self._copy(end)
                inside = end != '"'

    def _string(self, end: regex.Pattern[str]) -> Reading[None]:
        self._sink('"')
        yield from self._reader.past(end, lambda text: self._sink(quoted(self._spell(text))[1:-1]))
        self._sink('"')

    def _xml(self, root: Schema) -> Reading[None]:
        self._sink("{")
        comma, objects = "", alternatives(root, root)
        while found := (yield from self._reader.take(KEY)):
            key = self._spell(found[1])
            self._sink(f"{comma}{quoted(key)}: ")
            comma = ", "
            yield from self._reader.take(NEWLINE)
            schemas = [member(each, key) for each in objects]
            known = [each for schema in schemas if schema for each in alternatives(schema, root)]
            yield from self._xml_value(kinds(*known) or ANY_KIND)
        self._sink("}")

    def _xml_value(self, allowed: frozenset[str]) -> Reading[None]:
        reader = self._reader
        if "null" in allowed and (yield from reader.take(NULL)):
            self._sink("null")
        elif allowed <= {"string", "null"}:
            yield from self._string(VALUE_END)
        elif "string" not in allowed and allowed & {"array", "object"} and (found := (yield from reader.take(BRACKET))):
            yield from self._json(found[1])
            yield from reader.past(VALUE_END)
        else:
            parts: list[str] = []
            yield from reader.past(VALUE_END, parts.append)
            self._sink(converted(self._spell("".join(parts)), allowed))

    def _quoted(self) -> Reading[None]:
        self._sink("{")
        reader, brackets, at_key = self._reader, ["{"], True
        while brackets:
            yield from reader.before(VISIBLE)
            lead = yield from reader.take(self._lead)
            parts: list[str] = []
            if lead and not lead["quote"]:
                self._sink(", " if lead[0] == "," else lead[0])
                if lead[0] in "{[":
                    brackets.append(lead[0])
                elif lead[0] in "}]":
                    brackets.pop()
                at_key = lead[0] in "{," and brackets[-1] == "{"
            elif at_key:
                if lead:
                    yield from reader.past(self._quote, parts.append)
                yield from reader.past(COLON, parts.append)
                self._sink(quoted(self._spell("".join(parts))) + ": ")
                at_key = False
            elif lead:
                yield from self._string(self._quote)
            else:
                yield from reader.before(WORD_END, parts.append)
                self._sink(converted(self._spell("".join(parts)), ANY_KIND))
