"""JSON schemas, regular expressions and choices, as expressions in llguidance's dialect of Lark."""

import json
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from .checked import RequestError
from .constraints import Constraint, Grammar, JsonObject, JsonSchema, OneOf, Regex
from .grammars import DEADLINE_SECONDS, MOST_CHARACTERS
from .keywords import Place, Rewrite, Unenforceable
from .user_grammars import grammar_rule

LAYOUT = {"whitespace_pattern": r" |\n{1,2}[ \t]{0,32}", "json_allowed_escapes": 'nrbtf"\\'}
r"""There is no \u, with which a key could spell a listed property another way, and so escape its schema."""
MOST_SEARCHES = 8
"""How many keywords of a loose schema are hunted down one by one, before all from the next one on are let go."""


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
    spelt = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in option) for option in options)
    return _checked(f"/(?:{'|'.join(spelt)})/", param)


def regex_rule(pattern: str, param: str) -> str:
    r"""It must match the whole text. \d and \w are ASCII."""
    from llguidance import regex_to_lark

    _check_text(pattern, param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise RequestError(f"Cannot use {param}: it ends in a backslash.", param)
    return _checked(f"/{regex_to_lark(pattern or '()', 'dw')}/", param)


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
    schema, deadline = json.loads(text), time.monotonic() + DEADLINE_SECONDS
    omitted: set[Place] = set()
    for searches in range(MOST_SEARCHES + 1):
        whole = Rewrite(schema, strict, omitted)
        if not _fault(rule := _rule(whole)):
            return rule

        def fault(kept: int, places: list[Place] = whole.places) -> str:
            if time.monotonic() > deadline:
                raise TimeoutError
            return _fault(_rule(Rewrite(schema, strict, omitted.union(places[kept:]))))

        kept = bisect_left(range(len(whole.places) + 1), True, key=lambda kept: bool(fault(kept)))
        if strict:
            raise Unenforceable(whole.places[kept - 1] if kept else ((), "schema"), fault(kept))
        if not kept:
            break
        omitted.update(whole.places[kept - 1 : kept if searches < MOST_SEARCHES - 1 else None])
    return _json_rule("true", strict)


def _rule(rewrite: Rewrite) -> str:
    return "%json " + json.dumps({"x-guidance": LAYOUT, **rewrite.schema}, ensure_ascii=False)


def _fault(rule: str) -> str:
    """Why llguidance cannot compile it, if it cannot."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    if not failed:
        return ""
    if "coerce_one_of" in messages[0]:
        return "a value might match two of its parts; if that is fine, use anyOf"
    lines = messages[0].splitlines()  # A fault in a regular expression is named after a drawing of its place.
    line = next((line for line in lines if line.startswith("error: ")), lines[0])
    return line.split("): ", 1)[-1].removeprefix("error: ").removeprefix("failed to compile JSON schema: ")[:300]


def _checked(rule: str, param: str) -> str:
    _check_text(rule, param)
    if fault := _fault(rule):
        raise RequestError(f"Cannot use {param}: {fault}", param)
    return rule


def _check_text(text: str, param: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise RequestError(f"{param} is over {MOST_CHARACTERS} characters long.", param)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{param} holds a lone surrogate, which is not Unicode.", param) from None
