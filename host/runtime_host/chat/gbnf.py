"""Translates llama.cpp's GBNF into llguidance's dialect of Lark.

GBNF has no lexer. llguidance has one, which is what makes its masks fast, and it takes the longest match and never
backtracks. Its own converter ignores that, so a grammar such as `root ::= word "s"` can never end. This one makes a
terminal of each part that is not recursive, unless that terminal could swallow the start of what follows it.
"""

import re
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Literal

MAX_DEPTH = 100
MAX_EXPRESSIONS = 500_000
_TOKEN = re.compile(
    r"""\s+ | \#.* | (
        [\w-]+\s*::= | [\w-]+ | "(?:[^"\\]|\\.)*" | \[(?:[^\]\\]|\\.)*\] | \{[\s0-9,]*\} | !?<[^\s<>]*> | \S
    )""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[^xuU]|[\s\S]"
_COUNT = re.compile(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*(?:([0-9]{1,9})\s*)?)?\}")
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_NON_ASCII = 128
_ALL = (1 << _NON_ASCII + 1) - 1


class GbnfError(ValueError):
    pass


@dataclass(frozen=True, eq=False)
class _Expression:
    """Sets of characters are bit masks, with a bit for each ASCII character and one for all the others."""

    operator: Literal["leaf", "rule", "sequence", "choice", "repeat"]
    text: str = ""
    """The Lark of a leaf, the name of a recursive rule, or the count of a repeat."""
    parts: tuple["_Expression", ...] = ()
    regular: bool = True
    nullable: bool = False
    first: int = 0
    """The characters that can start a match."""
    extending: int = 0
    """The characters that can make a complete match longer."""


def is_gbnf(source: str) -> bool:
    return re.match(r"(?:\s|#.*)*+[\w-]+\s*::=", source) is not None


def gbnf_to_lark(source: str) -> str:
    """Raises GbnfError."""
    try:
        rules = _Parser(source).rules
        return _Writer(rules).grammar(rules["root"])
    except RecursionError:
        raise GbnfError("it is nested too deeply") from None


class _Parser:
    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        body: list[str] = []
        for token in _TOKEN.finditer(source):
            if token[1] in ('"', "["):
                raise GbnfError(f"it has an unclosed {token[1]}")
            if token[1] and token[1].endswith("::="):
                body = self._bodies[token[1].removesuffix("::=").strip()] = []
            elif token[1]:
                body.append(token[1])
        self._depth = self._size = 0
        self._references: dict[str, _Expression] = {}
        self.rules: dict[str, _Expression] = {}
        # A recursive rule's first characters depend on its own, so the parse is repeated until they stop growing.
        self._growing = True
        while self._growing:
            self._growing = False
            self.rules.clear()
            self._rule("root")

    def _rule(self, name: str) -> _Expression:
        if name not in self._bodies:
            raise GbnfError(f"the rule {name[:80]} is not defined")
        known = self._references.setdefault(name, _Expression("rule", name, regular=False))
        if name not in self.rules:
            self.rules[name] = known  # A rule that meets this entry is recursive.
            tokens = self._bodies[name][::-1]
            body = self.rules[name] = self._choice(tokens)
            if tokens:
                raise GbnfError(f"the rule {name[:80]} has a ) with no (")
            if not body.regular and (body.first, body.nullable) != (known.first, known.nullable):
                self._references[name] = replace(known, first=body.first, nullable=body.nullable)
                self._growing = True
        return self.rules[name] if self.rules[name].regular else self._references[name]

    def _choice(self, tokens: list[str]) -> _Expression:
        """Takes tokens from the end of the list, as far as a closing parenthesis."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise GbnfError(f"its rules and groups are nested over {MAX_DEPTH} deep")
        options: list[list[_Expression]] = [[]]
        while tokens and tokens[-1] != ")":
            self._size += 1
            if self._size > MAX_EXPRESSIONS:
                raise GbnfError("it is too large")
            token = tokens.pop()
            if token == "|":
                options.append([])
            elif options[-1] and (token in _REPEATS or token.startswith("{")):
                options[-1].append(_repeat(options[-1].pop(), token))
            else:
                options[-1].append(self._atom(token, tokens))
        self._depth -= 1
        parts = tuple(map(_sequence, options))
        if len(parts) == 1:
            return parts[0]
        nullable, first = any(part.nullable for part in parts), reduce(or_, (part.first for part in parts))
        extending = reduce(or_, (part.extending for part in parts), first if nullable else 0)
        return _Expression("choice", "", parts, all(part.regular for part in parts), nullable, first, extending)

    def _atom(self, token: str, tokens: list[str]) -> _Expression:
        if token == "(":
            group = self._choice(tokens)
            if not tokens:
                raise GbnfError("it has a ( with no )")
            tokens.pop()
            return group
        if token == ".":
            return _Expression("leaf", "/(?s:.)/", first=_ALL)
        if re.fullmatch(r"[\w-]+", token):
            return self._rule(token)
        if token.startswith('"'):
            codes = [_code(character) for character in re.findall(_CHARACTER, token[1:-1])]
            text = "".join(f"\\x{{{code:x}}}" for code in codes)
            return _Expression("leaf", f"/{text}/", first=_mask(codes[0], codes[0])) if codes else _sequence([])
        if token.startswith("["):
            return _character_class(token[1:-1])
        if token.startswith(("<", "!<[")) and token.endswith(">"):
            return _Expression("leaf", token.replace("!<[", "<[^"), regular=False)
        raise GbnfError(f"{token[:80]} is not supported here")


class _Writer:
    """Every group gets a name, since llguidance limits how deeply parentheses nest."""

    def __init__(self, rules: dict[str, _Expression]) -> None:
        self._rules = rules
        self._follows: dict[_Expression, int] = {}
        """For each expression that becomes a rule, the characters that can come after it."""
        self._pending: dict[_Expression, None] = {}
        self._numbers: dict[_Expression, int] = {}
        self._lines: dict[str, str] = {}

    def grammar(self, root: _Expression) -> str:
        self._lines["start"] = self._symbol(root, 0)
        while self._pending:
            expression, _ = self._pending.popitem()
            follow, symbols = self._follows[expression], []
            if expression.operator == "repeat" and expression.text != "{0,1}":
                follow |= expression.first
            for part in reversed(expression.parts):
                symbols.append(self._symbol(part, follow))
                if expression.operator == "sequence":
                    follow = part.first | (follow if part.nullable else 0)
            self._lines[self._name("r", expression)] = _joined(expression, symbols[::-1])
        return "\n".join(f"{name}: {body}" for name, body in self._lines.items())

    def _symbol(self, expression: _Expression, follow: int) -> str:
        if expression.operator == "rule":
            expression = self._rules[expression.text]
        if expression.operator == "leaf" or (expression.regular and not expression.extending & follow):
            return self._terminal(expression)
        if expression not in self._follows or follow & ~self._follows[expression]:
            self._follows[expression] = self._follows.get(expression, 0) | follow
            self._pending[expression] = None
        return self._name("r", expression)

    def _terminal(self, expression: _Expression) -> str:
        if expression.operator == "leaf":
            return expression.text
        if (name := self._name("T", expression)) not in self._lines:
            self._lines[name] = _joined(expression, [self._terminal(part) for part in expression.parts])
        return name

    def _name(self, prefix: str, expression: _Expression) -> str:
        return f"{prefix}{self._numbers.setdefault(expression, len(self._numbers))}"


def _joined(expression: _Expression, symbols: list[str]) -> str:
    return ((" | " if expression.operator == "choice" else " ").join(symbols) or '""') + expression.text


def _sequence(items: list[_Expression]) -> _Expression:
    """Neighbours are grouped wherever the lexer would otherwise take the second as part of the first."""
    runs: list[_Expression] = []
    for item in items:
        while runs and runs[-1].regular and item.regular and runs[-1].extending & item.first:
            item = _concatenation([runs.pop(), item])
        runs.append(item)
    return _concatenation(runs)


def _concatenation(items: list[_Expression]) -> _Expression:
    nullable, first, extending = True, 0, 0
    for item in items:
        first |= item.first if nullable else 0
        extending = item.extending | (extending if item.nullable else 0)
        nullable &= item.nullable
    return _Expression("sequence", "", tuple(items), all(item.regular for item in items), nullable, first, extending)


def _repeat(item: _Expression, token: str) -> _Expression:
    if count := _COUNT.fullmatch(token):
        low, high = int(count[1]), int(count[3]) if count[3] else None if count[2] else int(count[1])
    elif token in _REPEATS:
        low, high = _REPEATS[token]
    else:
        raise GbnfError(f"{token[:80]} is not a count")
    if high == 0:
        return _sequence([])
    extending = item.extending | (item.first if low != high else 0)
    nullable = item.nullable or not low
    return _Expression("repeat", f"{{{low},{high or ''}}}", (item,), item.regular, nullable, item.first, extending)


def _character_class(body: str) -> _Expression:
    negation = "^" if body.startswith("^") else ""
    pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", body.removeprefix("^"))
    ranges = [(_code(low), _code(high or low)) for low, high in pairs]
    mask = reduce(or_, (_mask(*bounds) for bounds in ranges), 0)
    text = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges)
    return _Expression("leaf", f"/[{negation}{text}]/", first=_ALL & ~mask | 1 << _NON_ASCII if negation else mask)


def _mask(low: int, high: int) -> int:
    return (2 << min(high, _NON_ASCII)) - (1 << min(low, _NON_ASCII)) if low <= high else 0


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    character = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(character, character)
    if character == "\\" or (len(character) == 2 and character[1].isalnum()):
        raise GbnfError(f"it has an unknown or incomplete escape, {character}")
    return ord(character[-1])
