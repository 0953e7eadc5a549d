"""Hold a call's arguments to its tool's schema, in each notation."""

from collections.abc import Sequence

from ..checked import RequestError
from ..keywords import Schema
from ..request import Tool
from ..schemas import literal
from .catalogue import END_PARAMETER, INLINE_END, OWN_LINES_END, PARAMETER, TAGS, Calls, Notation, Tags
from .lark import ANY, GAP, Lark, either, without
from .shapes import CONTAINERS, Shape, TooComplex, alternatives
from .value_rules import JsonValues, PythonValues, QuotedValues, any_of

CALL_ID, BRACKET = "/[a-zA-Z0-9]{9}/", r"/\s*[\[{]/"


def argument_rule(lark: Lark, calls: Calls, tool: Tool, schema: Schema) -> str:
    """From the end of a call's head to the end of the call. `schema` is the tool's `arguments_schema`."""
    try:
        if rule := _arguments(lark, calls, schema, tool.strict):
            return lark.rule(rule)
        raise RequestError("no arguments meet its schema.")
    except RecursionError:
        raise RequestError(f"The schema of the tool {tool.name} is nested too deeply.", "tools") from None
    except (RequestError, TooComplex) as error:
        code = error.code if isinstance(error, RequestError) else None
        raise RequestError(f"The tool {tool.name}: {error}", "tools", code) from None


def _arguments(lark: Lark, calls: Calls, schema: Schema, strict: bool) -> str | None:
    if calls.notation is Notation.XML:
        close = either(lark.loosely(form.removeprefix("<")) for form in calls.forms("close"))
        return _XmlArguments(lark, schema, strict).rule(f'{lark.gap} "<"', literal(PARAMETER[1:]), "", close)
    close = lark.loosely(calls.close)
    if tags := TAGS.get(calls.notation):
        return _TaggedArguments(lark, schema, strict, tags).rule(lark.gap, lark.text(tags.before_key), "", close)
    if calls.notation is Notation.PYTHON:
        arguments = _KeywordArguments(lark, schema, strict)
        return arguments.rule(rf"/\({GAP}/", "", arguments.comma, rf"/{GAP}\)/")
    values = (QuotedValues if calls.notation is Notation.QUOTED else JsonValues)(lark, schema, strict)
    if calls.before_id and not calls.id_after_name:
        close = f'({lark.loosely(calls.before_id)} {CALL_ID} "\\"")? {close}'
    braces = values.value([schema])
    return braces and f"{lark.gap} {braces} {close}"


class _Arguments(JsonValues):
    """For the notations in which the arguments are not written as nested objects are."""

    forbidden = ""
    """The characters that would end a key."""

    def rule(self, opening: str, lead: str, comma: str, close: str) -> str | None:
        shapes = self.of_kind(alternatives([self.root], self.root), "object")
        entries = any_of(self.entries(shape, lead, comma, close) for shape in shapes)
        return entries and f"{opening} {entries}"

    def key(self, key: str) -> str:
        if not key or key != key.strip() or not set(key).isdisjoint(self.forbidden):
            raise RequestError(f"this model's format of calls cannot name the parameter {key[:200]!r}.")
        return literal(key)

    def other_key(self, declared: Sequence[str]) -> str:
        return self.excluding(r"""/[^<>=,(){}\[\]"'\s]{1,256}/""", map(literal, declared))


class _KeywordArguments(_Arguments):
    forbidden = "=\n"

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        super().__init__(lark, root, strict)
        self._values = PythonValues(lark, root, strict)

    def after_key(self, schemas: Sequence[object]) -> str | None:
        value = self._values.value(schemas)
        return value and f"{self.lark.terminal('/ ?= ?/')} {value}"


class _TaggedArguments(_Arguments):
    """Each argument has tags of its own, between which a string is bare and any other value is JSON."""

    forbidden = '<"\n'

    def __init__(self, lark: Lark, root: Schema, strict: bool, tags: Tags) -> None:
        super().__init__(lark, root, strict)
        self._json, self._tags = JsonValues(lark, root, strict), tags

    def after_key(self, schemas: Sequence[object]) -> str | None:
        lark, tags = self.lark, self._tags
        strings, others = self.bare_values(schemas, tags.before_string == tags.before_json)
        options = [
            f"{lark.loosely(tags.before_string)} {lark.through(tags.after_value, self.before(tags.after_value, *each))}"
            for each in strings.items()
        ]
        if others:
            options.append(f"{lark.loosely(tags.before_json)} {others} {lark.text(tags.after_value)}")
        return lark.rule(f"{either(options)} {lark.gap}") if options else None

    def bare_values(self, schemas: Sequence[object], ambiguous: bool) -> tuple[dict[str, Shape], str | None]:
        """A terminal for each shape of string, and a rule for the other values.

        If `ambiguous`, the text alone tells them apart, and the parser takes it for another value where it spells one.
        """
        shapes = alternatives(schemas, self.root)
        strings = {self.letters(shape): shape for shape in self.strings(shapes)}
        if ambiguous and self.strict and any(map(_limits_containers, shapes)):
            # The parser cannot check an array or an object, so no string may look like one.
            held = {each if shape.constants else without(BRACKET, each): shape for each, shape in strings.items()}
            return held, any_of([None if ANY in strings else self.words(shapes), self._json.containers(shapes)])
        if ambiguous and ANY in strings:
            return {ANY: strings[ANY]}, None
        return strings, any_of([self.words(shapes), self._json.containers(shapes)])


class _XmlArguments(_TaggedArguments):
    """A string ends only where a tag follows its closing tag. So each value's rule takes that next tag's `<`."""

    forbidden = ">\n"

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        super().__init__(lark, root, strict, TAGS[Notation.XML])

    def after_key(self, schemas: Sequence[object]) -> str | None:
        lark = self.lark
        strings, others = self.bare_values(schemas, ambiguous=True)
        own_lines, inline = [], []
        for text, shape in strings.items():
            letters = self.before(END_PARAMETER, text, shape)
            # The parser drops a last line break, so that must not be what meets a limit.
            exact = shape.constants or (self.strict and shape.has(["minLength", "pattern"]))
            own_lines.append(lark.lazy(letters, rf"/\n{'' if exact else '?'}{OWN_LINES_END}</"))
            if letters == ANY:
                inline.append(lark.lazy(without(r'"\n"'), f"/{INLINE_END}</"))
            elif not (self.strict and shape.has(["maxLength"])):  # See `before`.
                inline.append(lark.lazy(rf"{letters} & /[^\n]*/", f"/{INLINE_END}</"))
        if others:
            own_lines.append(f"{others} /{GAP}{OWN_LINES_END}</")
            inline.append(f"{others} /{GAP}{INLINE_END}</")
        options = [f"{literal(tag)} {either(each)}" for tag, each in ((">\n", own_lines), (">", inline)) if each]
        return lark.rule(either(options)) if options else None


def _limits_containers(shape: Shape) -> bool:
    return not CONTAINERS.isdisjoint(shape.kinds) and any(part.keys() - {"type"} for part in shape.parts)
