"""JSON schemas, regular expressions and choices, as expressions in llguidance's dialect of Lark."""

import json
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .checked import RequestError
from .compiling import compile_error, json_source
from .constraints import Constraint, Grammar, JsonObject, JsonSchema, OneOf, Regex
from .grammars import DEADLINE_SECONDS, MOST_CHARACTERS
from .json_schema.algebra import TooManyCombinations
from .json_schema.patterns import escape, length_error
from .json_schema.reader import Reader
from .json_schema.writer import Writer
from .keywords import Place, TooComplex, Unenforceable
from .user_grammars import grammar_rule

BRANCHING = ("oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas")
MAX_SEARCHES = 16
"""For a loose schema. The first half each leave out one keyword, and the rest all from the failing one on."""


def literal(text: str) -> str:
    """An expression that matches just this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def constraint_rule(constraint: Constraint) -> str:
    match constraint:
        case JsonObject():
            return json_rule({"type": "object"}, True, constraint.param)
        case JsonSchema():
            return json_rule(constraint.json_schema, constraint.strict, constraint.param)
        case Regex():
            return regex_rule(constraint.pattern, constraint.param)
        case OneOf():
            return choice_rule(constraint.choices, constraint.param)
        case Grammar():
            _check_text(constraint.grammar, constraint.param)
            return grammar_rule(constraint.grammar, constraint.param)
    raise TypeError(f"{constraint.type} is more than one rule")


def choice_rule(options: Sequence[str], param: str) -> str:
    if not options:
        raise RequestError(f"{param} needs at least one choice.", param)
    # As one lexeme, so that a choice which begins another is no trouble, and thousands are none either.
    return _checked(f"/(?:{'|'.join(map(escape, options))})/", param)


def regex_rule(pattern: str, param: str) -> str:
    r"""It must match the whole text. \d and \w are ASCII."""
    from llguidance import regex_to_lark

    _check_text(pattern, param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RequestError(f"Cannot use {param}: it ends in a backslash.", param)
    rule = _checked(f"/{regex_to_lark(pattern or '()', 'dw')}/", param)
    if error := length_error(pattern):
        raise RequestError(f"Cannot use {param}: {error}.", param)
    return rule


def json_rule(schema: Mapping[str, Any] | bool, strict: bool, param: str) -> str:
    """If `strict`, it matches only what the schema allows. If not, it leaves out the keywords that it cannot enforce.

    It makes trial compilations, during which other threads run, so call it off the event loop.
    """
    try:
        text = json.dumps(schema, ensure_ascii=False, default=dict)
        _check_text(text, param)
        return _json_rule(text, strict)
    except RecursionError:
        raise RequestError(f"The schema in {param} is nested too deeply.", param) from None
    except TimeoutError:
        raise RequestError(f"The schema in {param} took over {DEADLINE_SECONDS:g} seconds to compile.", param) from None
    except Unenforceable as error:
        raise RequestError(f"The schema in {param} cannot be enforced: {error}", param) from None


@lru_cache(maxsize=256)
def _json_rule(text: str, strict: bool) -> str:
    schema, deadline = json.loads(text), time.thread_time() + DEADLINE_SECONDS
    omitted: set[Place] = set()

    def attempt(also_omitted: Sequence[Place] = ()) -> _Attempt:
        if time.thread_time() > deadline:
            raise TimeoutError
        return _rewrite(schema, strict, omitted.union(also_omitted))

    def first_failure(places: list[Place], errors: list[Unenforceable]) -> int:
        return bisect_left(range(len(places)), True, key=lambda kept: attempt(places[kept:]).fails_as(errors))

    searches = 0
    while searches < MAX_SEARCHES:
        rule, errors, failure, places = attempt()
        if not failure:
            return rule
        if all(error.place in omitted for error in errors):
            # No keyword is named as the cause, so search for the first one that makes it fail.
            searches += 1
            kept = first_failure(places, errors)
            errors = [Unenforceable(places[kept - 1] if kept else ((), "schema"), failure)]
            omitted.update(places[kept:] if searches > MAX_SEARCHES // 2 else ())
        if strict:
            raise errors[0]
        omitted.update(error.place for error in errors)
    return _json_rule("true", strict)


class _Attempt(NamedTuple):
    rule: str
    errors: list[Unenforceable]
    failure: str
    """Why the rule is of no use, if it is not. `errors` names the keywords, where they are known."""
    places: list[Place]

    def fails_as(self, errors: list[Unenforceable]) -> bool:
        """A search leaves keywords out, which can bring errors of its own. Those do not count."""
        known = {error.place for error in errors}
        return bool(self.failure) and (not self.errors or any(error.place in known for error in self.errors))


def _rewrite(schema: Any, strict: bool, omitted: set[Place]) -> _Attempt:
    reader = Reader(schema, strict, omitted)
    try:
        writer = Writer(reader.algebra, reader.term(()), strict)
    except TooComplex as error:
        # A search for the cause of too many combinations would pay for them again at each step.
        blamed = [place for place in reader.places if place[1] in BRANCHING and isinstance(error, TooManyCombinations)]
        return _Attempt("", [Unenforceable(place, str(error)) for place in blamed], str(error), list(reader.places))
    if writer.errors:
        return _Attempt("", list(writer.errors.values()), "it is not supported", list(reader.places))
    if writer.schema is None:
        return _Attempt("", [], "no value fits the schema", list(reader.places))
    rule = json_source(writer.schema, writer.needs_escapes)
    too_long = f"its grammar is over {MOST_CHARACTERS} characters long" if len(rule) > MOST_CHARACTERS else ""
    return _Attempt(rule, [], too_long or compile_error(rule), list(reader.places))


def _checked(rule: str, param: str) -> str:
    _check_text(rule, param)
    if fault := compile_error(rule):
        raise RequestError(f"Cannot use {param}: {fault}", param)
    return rule


def _check_text(text: str, param: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise RequestError(f"{param} is over {MOST_CHARACTERS} characters long.", param)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{param} holds a lone surrogate, which is not Unicode.", param) from None
