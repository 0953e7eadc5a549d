"""Read a call's arguments in each notation, and write them as JSON text while they arrive."""

import json
from collections.abc import Sequence
from contextlib import suppress

import regex
from pydantic_core import from_json

from ..keywords import Schema
from .catalogue import (
    END_FUNCTION,
    INLINE_END,
    OWN_LINES_END,
    PARAMETER,
    QUOTE,
    SPACE,
    TAGS,
    Calls,
    Notation,
    Tags,
    exactly,
    loosely,
)
from .markers import Markers
from .reader import Reader, Reading, Sink
from .shapes import CONTAINERS, Shape, TooComplex, alternatives, kinds_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print these, so models have learnt them."""
NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
ANYTHING = [Shape([])]
ESCAPES = dict(zip("\\'\"/abfnrtv\n", [*"\\'\"/\a\b\f\n\r\t\v", ""], strict=True))

SIGN, STRING_END = regex.compile(r'["{}\[\]]'), regex.compile(r'"|\\.', regex.DOTALL)
VISIBLE, NEWLINE = regex.compile(r"\S"), regex.compile("\n")
COLON, EQUALS = regex.compile(":"), regex.compile("=")
WORD_END, BRACKET = regex.compile(r"[,}\])]"), regex.compile(SPACE + r"([{\[])")
NEXT_TAG = f"(?={exactly(PARAMETER)}|{exactly(END_FUNCTION)})"
XML_ENDS = {True: regex.compile(f"\n?{OWN_LINES_END}{NEXT_TAG}"), False: regex.compile(f"\n?{INLINE_END}{NEXT_TAG}")}
"""By whether the value began on a line of its own."""
PYTHON_ENDS = {quote: regex.compile(rf"{quote}|\\(.)", regex.DOTALL) for quote in "\"'"}
SURROGATE_PAIR = regex.compile(r"([dD][89abAB]\p{AHex}{2})\\u([dD][c-fC-F]\p{AHex}{2})")
CODE_POINTS = {
    "x": regex.compile(r"\p{AHex}{2}"),
    "u": regex.compile(r"(?![dD][89a-fA-F])\p{AHex}{4}"),
    "U": regex.compile(r"00(?:10|0[1-9a-fA-F])\p{AHex}{4}"),
}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def converted(text: str, shapes: Sequence[Shape]) -> str:
    """Bare text as JSON: another kind of value if it spells one that is allowed, else the very same string."""
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    strings = [shape for shape in shapes if "string" in shape.kinds]
    if any(text in (shape.constants or ()) for shape in strings):
        return quoted(text)
    with suppress(ValueError):
        value = from_json(word, allow_inf_nan=False)
        fits = (shape.admits(value) if strings else shape.kinds & kinds_of(value) for shape in shapes)
        if not isinstance(value, str) and any(fits):
            return word
    return quoted(text)


class Arguments:
    def __init__(self, calls: Calls, markers: Markers, reader: Reader, sink: Sink) -> None:
        self._reader, self._mark, self._spell, self._sink = reader, markers.mark, markers.spell, sink
        self._notation, self._close = calls.notation, calls.close
        self._quote = regex.compile(exactly(markers.mark(QUOTE)))
        quotes = "[\"']" if calls.notation is Notation.PYTHON else self._quote.pattern
        self._lead = regex.compile(rf"(?P<quote>{quotes})|[{{}}\[\],{')' * (calls.notation is Notation.PYTHON)}]")

    @property
    def opening(self) -> str:
        """A pattern for what must follow a call's head. `read` goes on from its end."""
        if self._notation is Notation.GLM:  # Nothing else ends the tool's name.
            return f"(?={loosely(self._mark(self._notation.value))}|{loosely(self._mark(self._close))})"
        return "" if self._notation in TAGS else loosely(self._notation.value[0])

    def read(self, schema: Schema) -> Reading[None]:
        if tags := TAGS.get(self._notation):
            return self._tagged(tags, schema)
        return self._json("{") if self._notation is Notation.JSON else self._literals(self._notation.value)

    def _copy(self, text: str) -> None:
        self._sink(self._spell(text))

    def _escape(self, text: str) -> None:
        self._sink(quoted(self._spell(text))[1:-1])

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
        yield from self._reader.past(end, self._escape)
        self._sink('"')

    def _tagged(self, tags: Tags, root: Schema) -> Reading[None]:
        reader, is_xml = self._reader, self._notation is Notation.XML
        before_key, before_string, before_json = (loosely(self._mark(tag)) for tag in tags[:3])
        key_tag = regex.compile(f"{before_key}([^\n]{{1,1024}}?)(?:(?P<string>{before_string})|{before_json})")
        end, comma = regex.compile(exactly(self._mark(tags.after_value))), ""
        self._sink("{")
        while found := (yield from reader.take(key_tag)):
            key = self._spell(found[1]).strip()
            self._sink(f"{comma}{quoted(key)}: ")
            comma = ", "
            if is_xml:
                end = XML_ENDS[bool((yield from reader.take(NEWLINE)))]
            if tags.before_string == tags.before_json:
                yield from self._bare_value(_shapes_of(key, root), end)
            elif found["string"]:
                yield from self._string(end)
            else:
                yield from self._bare_value([Shape([{"type": ["number", "boolean", "null", *CONTAINERS]}])], end)
        self._sink("}")

    def _bare_value(self, shapes: Sequence[Shape], end: regex.Pattern[str]) -> Reading[None]:
        reader, kinds = self._reader, {kind for shape in shapes for kind in shape.kinds}
        if "null" in kinds and (yield from reader.take(regex.compile(f"(?:None|null)(?={SPACE}{end.pattern})"))):
            self._sink("null")
            yield from reader.past(end)
        elif "string" in kinds and kinds <= {"string", "null"}:
            yield from self._string(end)
        elif "string" not in kinds and kinds & CONTAINERS and (found := (yield from reader.take(BRACKET))):
            yield from self._json(found[1])
            yield from reader.past(end)
        else:
            parts: list[str] = []
            yield from reader.past(end, parts.append)
            self._sink(converted(self._spell("".join(parts)), shapes))

    def _literals(self, bracket: str) -> Reading[None]:
        """Gemma 4's notation, or Python's."""
        self._sink("{")
        reader, brackets, at_key, comma = self._reader, [bracket], True, ""
        while brackets:
            yield from reader.before(VISIBLE)
            lead = yield from reader.take(self._lead)
            sign = lead[0] if lead and not lead["quote"] else ""
            if sign == ",":
                comma, at_key = ", ", brackets[-1] != "["
                continue
            if sign in ("}", "]", ")"):  # A comma before it is dropped, since JSON has none there.
                self._sink("]" if brackets.pop() == "[" else "}")
                comma, at_key = "", False
                continue
            self._sink(comma + sign)
            comma, parts = "", list[str]()
            if sign:
                brackets.append(sign)
                at_key = sign == "{"
            elif at_key:
                key = yield from self._key(lead[0] if lead else "", EQUALS if brackets[-1] == "(" else COLON)
                self._sink(f"{quoted(key)}: ")
                at_key = False
            elif lead:
                self._sink('"')
                yield from self._quoted(lead[0], self._escape)
                self._sink('"')
            else:
                parts.append((yield from reader.past(VISIBLE))[0])
                yield from reader.before(WORD_END, parts.append)
                self._sink(converted(self._spell("".join(parts)), ANYTHING))

    def _key(self, quote: str, end: regex.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        if quote:
            yield from self._quoted(quote, parts.append)
        yield from self._reader.past(end, None if quote else parts.append)
        key = self._spell("".join(parts))
        if quote:
            return key
        key = key.rstrip()
        # Gemma 4 sometimes puts a key such as content-type in ordinary quotes.
        return key[1:-1] if len(key) > 1 and key[0] == key[-1] and key[0] in "\"'" else key

    def _quoted(self, quote: str, sink: Sink) -> Reading[None]:
        """Give `sink` the text of a string, from just after its opening quote."""
        reader = self._reader
        if quote not in PYTHON_ENDS:
            yield from reader.past(self._quote, sink)
            return
        while letter := (yield from reader.past(PYTHON_ENDS[quote], sink))[1]:
            if letter == "u" and (pair := (yield from reader.take(SURROGATE_PAIR))):
                sink(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
            elif letter in CODE_POINTS and (digits := (yield from reader.take(CODE_POINTS[letter]))):
                sink(chr(int(digits[0], 16)))
            else:  # As in Python, a backslash that escapes nothing is kept.
                sink(ESCAPES.get(letter, "\\" + letter))


def _shapes_of(key: str, root: Schema) -> list[Shape]:
    """What an argument may be. One that the schema does not allow may be anything."""
    with suppress(TooComplex):
        objects = alternatives([root], root)
        return [shape for each in objects for shape in alternatives(each.member(key), root)] or ANYTHING
    return ANYTHING
