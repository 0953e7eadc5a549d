"""Rules for a schema's values as JSON, as Python literals and in Gemma 4's notation, with keys in any order.

llguidance's own `%json` fixes the order of keys. So objects and arrays are written here, and it gets the scalars.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ..checked import RequestError
from ..compiling import compile_error
from ..json_schema.patterns import is_unsatisfiable
from ..keywords import Schema
from ..schemas import choice_rule, literal, regex_rule
from .any_order import Entry, any_order
from .catalogue import QUOTE
from .lark import ANY, GAP, Lark, either, without
from .shapes import CONTAINERS, NUMBER_TESTS, OPTIONS, Shape, TooComplex, alternatives, kinds_of
from .writing import is_bare_key

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
SCALAR_KEYWORDS = {*STRING_KEYWORDS, *NUMBER_TESTS, "const", "enum"}
REGEX_WORD = re.compile(r"\\.|\[(?:\\.|[^\]])+\]|.", re.DOTALL)
ANCHORS = {"^", r"\A"}, {"$", r"\z"}
PYTHON_WORDS = {True: "True", False: "False", None: "None"}
OPEN_BRACE, OPEN_BRACKET, COMMA, COLON = rf"/\{{{GAP}/", rf"/\[{GAP}/", f"/{GAP},{GAP}/", f"/{GAP}:{GAP}/"
"""A sign takes the white space after it, so few tokens reach the next key, where the parser has the most to do."""
MAX_VALUES = 20_000
"""Where references meet in `allOf`, there may be a rule for each set of them."""


def any_of(options: Iterable[str | None]) -> str | None:
    """None stands for a rule that nothing matches."""
    possible = list(dict.fromkeys(filter(None, options)))
    return either(possible) if possible else None


@lru_cache(maxsize=4096)
def _is_satisfiable(rule: str) -> bool:
    """The whole schema has compiled, but a part of it may be one that no value meets."""
    if (error := compile_error(rule)) and not is_unsatisfiable(error):
        raise RequestError(f"a part of its schema cannot be enforced: {error}")
    return not error


class JsonValues:
    """Subclasses change how scalars and keys are spelt."""

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        self.lark, self.root, self.strict = lark, root, strict
        self.comma = lark.terminal(COMMA)
        self._rules: dict[str, str | None] = {}
        self._reused: set[str] = set()

    def value(self, schemas: Sequence[object]) -> str | None:
        """A rule for the values that meet all of `schemas`, or None if there are none."""
        shapes = alternatives(schemas, self.root)
        key = json.dumps([shape.parts for shape in shapes])
        if key in self._rules:
            self._reused.add(key)
            return self._rules[key]
        if len(self._rules) > MAX_VALUES:
            raise TooComplex(f"it has over {MAX_VALUES} different subschemas")
        if all(CONTAINERS.isdisjoint(shape.kinds) for shape in shapes):
            body = self.scalars(shapes)
            self._rules[key] = body and self.lark.rule(body)
            return self._rules[key]
        name = self._rules[key] = self.lark.reserve()
        if body := any_of([self.scalars(shapes), self.containers(shapes)]):
            self.lark.define(name, body)
        elif key in self._reused:
            raise TooComplex("no value meets one of its recursive subschemas")
        else:
            self._rules[key] = None
        return self._rules[key]

    def scalars(self, shapes: Sequence[Shape]) -> str | None:
        return self.json_scalars(shapes, {"string", "integer", "number", "boolean", "null"})

    def json_scalars(self, shapes: Sequence[Shape], kinds: set[str]) -> str | None:
        rule = self._scalar_source(shapes, kinds)
        return rule and self.lark.rule(rule)

    def words(self, shapes: Sequence[Shape]) -> str | None:
        """Numbers, booleans and null. Templates print the last two as Python does, so models have learnt that too."""
        admitted = [value for value in PYTHON_WORDS if any(shape.admits(value) for shape in shapes)]
        words = [literal(word) for value in admitted for word in (json.dumps(value), PYTHON_WORDS[value])]
        return any_of([self.json_scalars(shapes, {"integer", "number"}), *words])

    def containers(self, shapes: Sequence[Shape]) -> str | None:
        return any_of([self.objects(shapes), *map(self._array, self.of_kind(shapes, "array"))])

    def objects(self, shapes: Sequence[Shape]) -> str | None:
        objects = self.of_kind(shapes, "object")
        if any(map(self._whole_keywords, objects)):
            return self.whole_objects(objects)
        return any_of(map(self._object, objects))

    def whole_objects(self, shapes: Sequence[Shape]) -> str | None:
        """For objects with keywords that are not taken apart here. Their keys keep the schema's order."""
        options = [{"allOf": list(shape.parts)} if shape.parts else {} for shape in shapes]
        rule = self._source({"type": "object", "anyOf": options, "$defs": self.root.get("$defs", {})})
        return rule and self.lark.rule(rule)

    def of_kind(self, shapes: Sequence[Shape], kind: str) -> list[Shape]:
        """Those that may be an array or an object, with one shape for each such constant."""
        found: list[Shape] = []
        for shape in shapes:
            if kind in shape.kinds:
                constants = [value for value in shape.constants or () if kind in kinds_of(value)]
                found += map(shape.pinned, constants) if constants else [shape]
        return found

    def key(self, key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def other_key(self, declared: Sequence[str]) -> str:
        return self.excluding(r'/"([^"\\\x00-\x1F\x7F]|\\[nrbtf"\\])*"/', map(self.key, declared))

    def excluding(self, terminal: str, others: Iterable[str]) -> str:
        excluded = any_of(others)
        return self.lark.terminal(f"{terminal} & ~{excluded}" if excluded else terminal)

    def after_key(self, schemas: Sequence[object]) -> str | None:
        value = self.value(schemas)
        return value and f"{self.lark.terminal(COLON)} {value}"

    def entries(self, shape: Shape, lead: str, comma: str, close: str) -> str | None:
        """An object's entries, then `close`."""
        self.refuse(self._whole_keywords(shape))
        entries = []
        for key in shape.keys:
            if value := self.after_key(shape.member(key)):
                entries.append(Entry(self.key(key), value, key in shape.required))
            elif key in shape.required:
                return None
        value = self.after_key(shape.member(None))
        other = value and f"{self.other_key(shape.keys)} {value}"
        empty = not any(shape.values("minProperties"))
        return any_order(self.lark, entries, other, lead, comma, close, empty) if entries or other or empty else None

    def refuse(self, keywords: Iterable[str]) -> None:
        if self.strict and (keyword := min(keywords, default=None)):
            raise RequestError(f"{keyword} cannot be enforced in this model's format of calls. Leave it or strict out.")

    def letters(self, shape: Shape) -> str:
        """A terminal for a string that is written without escapes. Without `strict`, only constants limit it."""
        self.refuse(["format"] if shape.has(["format"]) else [])
        limits = []
        if shape.constants is not None:
            limits.append(choice_rule([value for value in shape.constants if isinstance(value, str)], "tools"))
        if self.strict and shape.has(["minLength", "maxLength"]):
            least, most = max(shape.values("minLength"), default=0), min(shape.values("maxLength"), default=None)
            limits.append(f"/(?s:.){{{int(least)},{'' if most is None else int(most)}}}/")
        for pattern in shape.values("pattern") if self.strict else ():
            # An anchor in any one branch closes that side for all, which can only allow less.
            before, after = (ANY if side.isdisjoint(REGEX_WORD.findall(pattern)) else "" for side in ANCHORS)
            limits.append(f"({before} {regex_rule(pattern, 'tools')} {after})")
        return f"({' & '.join(limits)})" if limits else ANY

    def before(self, end: str, letters: str, shape: Shape) -> str:
        """The parser stops at the first `end`, so that must not come while the string has yet to meet its limits."""
        if not (self.strict and shape.has(["minLength", "pattern"])) or self.lark.markers.mark(end) != end:
            return letters
        holds_end = f"{ANY} {literal(end)}"
        if not shape.has(["maxLength"]):
            return without(holds_end, letters)
        # llguidance's lexer runs out of fuel on a ban beside a large maximum, so only the string's start is searched.
        least, most = int(max(shape.values("minLength"), default=0)), int(min(shape.values("maxLength")))
        if most <= (start := least + len(end) + 1):
            return without(holds_end, letters)
        if shape.has(["pattern", "const", "enum"]):
            return letters
        short, long = (without(holds_end, f"/(?s:.){{{count}}}/") for count in (f"{least},{start}", start))
        return either([short, f"{long} /(?s:.){{0,{most - start}}}/"])

    def strings(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes that some string meets."""
        return [shape for shape in shapes if self._scalar_source([shape], {"string"})]

    def _scalar_source(self, shapes: Sequence[Shape], kinds: set[str]) -> str | None:
        options = []
        for shape in shapes:
            parts = [{name: part[name] for name in part if name in SCALAR_KEYWORDS} for part in shape.parts]
            if types := sorted(shape.kinds & kinds):
                options.append({"allOf": [{"type": types}, *filter(None, parts)]})
        return self._source({"anyOf": options}) if options else None

    def _source(self, part: Schema) -> str | None:
        """A part of the root needs no rewriting, and takes the root's options. None if no value meets it."""
        rule = "%json " + json.dumps({OPTIONS: self.root[OPTIONS], **part}, ensure_ascii=False)
        return rule if _is_satisfiable(rule) else None

    def _whole_keywords(self, shape: Shape) -> list[str]:
        keywords = ["patternProperties"] if any(shape.values("patternProperties")) else []
        if max(shape.values("minProperties"), default=0) > max(len(shape.required), 1):
            keywords.append("minProperties")
        closed = False in shape.member(None)
        if any(most < len(shape.keys) or not closed for most in shape.values("maxProperties")):
            keywords.append("maxProperties")
        return keywords

    def _object(self, shape: Shape) -> str | None:
        entries = self.entries(shape, "", self.comma, self.lark.loosely("}"))
        return entries and f"{self.lark.terminal(OPEN_BRACE)} {entries}"

    def _array(self, shape: Shape) -> str | None:
        least = int(max(shape.values("minItems"), default=0))
        listed = max([1, *map(len, shape.values("prefixItems"))])
        items = [self.value(shape.item(index)) for index in range(listed + 1)]  # The last one repeats.
        ends = [*map(int, shape.values("maxItems")), *(index for index, item in enumerate(items) if not item)]
        most = min(ends, default=None)
        if most is not None and most < least:
            return None
        rest = ""
        if most is None or most > listed:
            rest = f"({self.comma} {items[-1]}){{{max(least - listed, 0)},{most - listed if most else ''}}}"
        for index in reversed(range(listed if most is None else min(listed, most))):
            rest = self.lark.rule(f"{self.comma if index else ''} {items[index]} {rest}") + "?" * (index >= least)
        return f"{self.lark.terminal(OPEN_BRACKET)} {rest} {self.lark.loosely(']')}"


class PythonValues(JsonValues):
    """A string has either kind of quote. One whose text is limited has double quotes and JSON's escapes."""

    STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""

    def scalars(self, shapes: Sequence[Shape]) -> str | None:
        strings = [shape for shape in shapes if "string" in shape.kinds]
        unlimited = [shape for shape in strings if not (self.strict and shape.has(STRING_KEYWORDS))]
        if any(shape.constants is None for shape in unlimited):
            return any_of([self.lark.terminal(self.STRING), self.words(shapes)])
        choices = [repr(value) for shape in unlimited for value in shape.constants or () if isinstance(value, str)]
        single = self.lark.terminal(choice_rule(choices, "tools")) if choices else None
        return any_of([self.json_scalars(strings, {"string"}), single, self.words(shapes)])

    def key(self, key: str) -> str:
        return self.lark.terminal(either([super().key(key), literal(repr(key))]))

    def other_key(self, declared: Sequence[str]) -> str:
        """It has no escapes, with which it could spell a declared key."""
        spellings = (literal(quote + key + quote) for key in declared for quote in "\"'")
        return self.excluding(r"""/"[^"\\\n]*"|'[^'\\\n]*'/""", spellings)


class QuotedValues(JsonValues):
    """Gemma 4's notation."""

    BARE_KEY = r"/[^:,{}\[\]<>\x00-\x20]{1,256}/"

    def scalars(self, shapes: Sequence[Shape]) -> str | None:
        strings = (self._quoted(self.before(QUOTE, self.letters(shape), shape)) for shape in self.strings(shapes))
        return any_of([*strings, self.words(shapes)])

    def whole_objects(self, shapes: Sequence[Shape]) -> str | None:
        return any_of(map(self._object, shapes))

    def key(self, key: str) -> str:
        return literal(key) if is_bare_key(key) else self._quoted(literal(key))

    def other_key(self, declared: Sequence[str]) -> str:
        bare = self.excluding(self.BARE_KEY, (literal(q + key + q) for key in declared for q in ("", '"', "'")))
        return either([bare, self._quoted(self.excluding(r"/[^<\n]{1,256}/", map(literal, declared)))])

    def _quoted(self, letters: str) -> str:
        return self.lark.rule(f"{self.lark.text(QUOTE)} {self.lark.through(QUOTE, letters)}")
