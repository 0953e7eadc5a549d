"""A schema's regular expressions: translated from ECMAScript to Rust's syntax, and tested by llguidance itself."""

import json
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import accumulate, takewhile

import regex

from ..compiling import compile_error, json_source
from ..keywords import TooComplex

MAX_PREFIX = 100
MAX_LOOKAHEADS = 16
MAX_REQUIRED_LENGTH = 20_000
"""llguidance works out all the text that a pattern forces, and runs out of lexer states on a much longer run."""
MAX_COMPLEMENT = 1 << 20
"""The pattern for all strings but some grows with the square of their lengths."""
_ESCAPE = r"\\(?:u[dD][89abAB]\w\w\\u\w{4}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[pPux]\{[^{}]*\}|c[A-Za-z]|[\s\S])"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\\[\s\S]|[^\]\\])*\]?|\{{[0-9]+(?:,[0-9]*)?\}}|\(\?(?:P?<\w+>|<?[=!]|[a-z]*:|[a-z]+\))|[\s\S]"
)
_CLASS_ITEM = re.compile(rf"{_ESCAPE}|[\s\S]")
_NARROW = {
    "d": "0-9",
    "D": r"\P{Nd}",
    "w": "0-9A-Za-z_",
    "W": r"\t\n\r -\x{2f}:-@\x{5b}-\x{5e}`\x{7b}-\x{7e}\p{S}\p{Z}\p{Pd}\p{Ps}\p{Pe}\p{Po}",
    "s": r" \t-\r",
    "S": r"!-\x{7e}\x{a1}-\x{167f}\x{1681}-\x{1fff}\x{200b}-\x{2027}\x{2030}-\x{205e}\x{2060}-\x{2fff}"
    r"\x{3001}-\x{fefe}\x{ff00}-\x{10ffff}",
}
_WIDE = {
    "d": r"\p{Nd}",
    "D": r"\x{0}-\x{2f}:-\x{10ffff}",
    "w": r"\p{L}\p{N}_",
    "W": r"\x{0}-\x{2f}:-@\x{5b}-\x{5e}`\x{7b}-\x{10ffff}",
    "s": r"\p{Z}\t-\r\x{1c}-\x{1f}\x{85}\x{feff}",
    "S": r"\x{0}-\x{8}\x{e}-\x{1f}!-\x{10ffff}",
}
r"""Validators disagree on whether \d, \w and \s go beyond ASCII. A class allows only what all of them allow, so it
takes the narrow set, and a negated class takes the wide one. In a pattern that must not match, it is the reverse."""
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_RARE_CONTROL = re.compile(r"\[\^(?:\\.|[^\]\\])*\]?|(\\x\{(?:[0-7bef]|1[0-9a-f]|7f)\})")


def translate(pattern: str, negated: bool = False) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Patterns that must match, and patterns that must not. Each look-ahead at the start becomes one of its own."""
    tokens, wanted = _TOKEN.findall(pattern), []
    unwanted: list[str] = []
    for _ in range(MAX_LOOKAHEADS):
        if tokens[:2] not in (["^", "(?="], ["^", "(?!"]) or not (end := _group_end(tokens)):
            break
        options = [["^", *option] for option in _options(tokens[2:end])]
        if tokens[1] == "(?=":
            wanted.append("|".join(_joined(option, negated) for option in options))
        else:
            unwanted += (_joined(option, not negated) for option in options)
        tokens = ["^", *tokens[end + 1 :]]
    return (*wanted, _joined(tokens, negated)), tuple(unwanted)


def matches_everything(pattern: str) -> bool:
    return "$" not in _TOKEN.findall(pattern) and matches(pattern, "")


def length_error(pattern: str) -> str:
    """Why a pattern that compiles is refused, if any part of it, even an optional one, requires too much text."""
    groups: list[list[float]] = [[0]]  # For each open group, the least length of each of its alternatives.
    last = 0.0
    for token in _TOKEN.findall(pattern):
        if token == "|":
            groups[-1].append(0)
        elif _opens_group(token):
            groups.append([0])
        elif token in ("*", "?") or (token[0] == "{" and len(token) > 1):
            count = float(token[1:-1].partition(",")[0] or 0)
            groups[-1][-1] += last * (count - 1)
            last = 0  # A question mark after a count only makes it lazy.
        else:
            last = min(groups.pop()) if token == ")" and groups[1:] else _is_atom(token)
            groups[-1][-1] += last
        if groups[-1][-1] > MAX_REQUIRED_LENGTH:
            return f"it requires a run of over {MAX_REQUIRED_LENGTH} characters"
    return ""


def avoiding(pattern: str) -> list[str] | None:
    """Patterns that together allow ordinary strings and none that this one matches, or None if none are known.

    That is so where each alternative is one character anywhere, or begins at the start with fixed characters.
    """
    tokens = _TOKEN.findall(pattern)
    if tokens[:1] == ["("] and _group_end(tokens) == len(tokens) - 1:
        tokens = tokens[1:-1]
    patterns = []
    for option in _options(tokens):
        anchored = option[:1] == ["^"]
        atoms = list(takewhile(_is_atom, option[anchored:]))
        rest = option[anchored + len(atoms) :]
        if rest and rest[0].startswith(("*", "?", "{0")):
            atoms = atoms[:-1]
        if anchored and (atoms or rest == ["$"]) and len(atoms) <= MAX_PREFIX:
            ways = [f"{''.join(atoms[:index])}({_other_than(atom)}(?s:.*))?" for index, atom in enumerate(atoms)]
            patterns.append(f"^({'|'.join(ways + [''.join(atoms) + '(?s:.+)'] * (rest == ['$']))})$")
        elif len(atoms) == 1 and rest in ([], ["+"]):
            patterns.append(f"^{_other_than(atoms[0])}*$")
        else:
            return None
    return patterns


def complement_of(texts: Collection[str]) -> str:
    """A pattern for every string but these."""
    if sum(len(text) ** 2 for text in texts) > MAX_COMPLEMENT:
        raise TooComplex("the strings that it excludes are too long or too many")
    following: dict[str, set[str]] = {}
    for text in sorted(texts):
        for length in range(len(text) + 1):
            following.setdefault(text[:length], set()).update(text[length : length + 1])
    options = []
    for prefix, letters in following.items():
        other = f"[^{escape(''.join(sorted(letters)))}]" if letters else "(?s:.)"
        options.append(f"{escape(prefix)}({other}(?s:.*)){'' if prefix in texts else '?'}")
    return f"^({'|'.join(options)})$"


def for_json(pattern: str) -> str:
    r"""llguidance lets \" and \\ through any class that has every control character, so such a class loses U+0000."""

    def mended(token: str) -> str:
        if not token.startswith("["):
            return token
        members = regex.sub(r"\\x\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", token)
        if not regex.fullmatch(members, "\0") or regex.fullmatch(f"{members}+", '"\\'):
            return token
        return token[:-1] + r"\x{0}]" if token.startswith("[^") else token.replace(r"\x{0}-", r"\x{1}-")

    try:
        return "".join(map(mended, _TOKEN.findall(pattern)))
    except regex.error as error:
        raise TooComplex(f"a character class cannot be read: {error}") from None


def names_rare_control(pattern: str) -> bool:
    r"""Whether a translated pattern asks for a character that JSON can only write with \u."""
    return any(_RARE_CONTROL.findall(pattern))


def matches(pattern: str, text: str, keyword: str = "pattern") -> bool:
    is_quoted = keyword == "pattern" and ('"' in text or "\\" in text)
    return _tester(keyword, for_json(pattern) if is_quoted else pattern)(text)


@lru_cache(maxsize=1024)
def string_error(
    patterns: tuple[str, ...], formats: tuple[str, ...] = (), low: int = 0, high: int | None = None
) -> str:
    """Why llguidance has no string that meets all of these, if it has none."""
    parts = [{"pattern": each} for each in patterns] + [{"format": each} for each in formats]
    sizes = {"minLength": low} | ({} if high is None else {"maxLength": high})
    return compile_error(json_source({"type": "string", **sizes, "allOf": parts}, escapes=True))


def is_unsatisfiable(error: str) -> bool:
    return error.startswith("Unsatisfiable")


@lru_cache(maxsize=256)
def _tester(keyword: str, value: str) -> Callable[[str], bool]:
    """Python's own engine backtracks, so a user's pattern could keep it busy for ever."""
    from llguidance import LLMatcher, LLTokenizer

    source = json_source({"type": "string", keyword: value}, escapes=True)
    first = LLMatcher(LLTokenizer("byte"), f"start: {source}", log_level=0)

    def test(text: str) -> bool:
        matcher, quoted = first.deep_copy(), json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
        return matcher.consume_tokens(list(quoted.encode())) and matcher.is_accepting()

    return test


def _depths(tokens: list[str]) -> list[int]:
    """How many groups are open after each token."""
    return list(accumulate(_opens_group(token) - (token == ")") for token in tokens))


def _opens_group(token: str) -> bool:
    return token[0] == "(" and token[-1] != ")"


def _options(tokens: list[str]) -> list[list[str]]:
    options: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    return options


def _group_end(tokens: list[str]) -> int | None:
    """Where the first group closes, unless the pattern has alternatives outside all groups."""
    ends = (index for index, depth in enumerate(_depths(tokens)) if not depth and tokens[index] == ")")
    return next(ends, None) if len(_options(tokens)) == 1 else None


def _is_atom(token: str) -> bool:
    return token[0] not in "()|^$*+?{"


def _other_than(atom: str) -> str:
    members = atom[1:-1] if atom.startswith("[") else atom
    return f"[{members[1:]}]" if members.startswith("^") else f"[^{members}]"


def _joined(tokens: list[str], wide: bool) -> str:
    return "".join(_token(token, wide) for token in tokens)


def _token(token: str, wide: bool) -> str:
    if token == ".":
        return r"[^\n]" if wide else r"[^\n\r\x{2028}\x{2029}]"
    if re.fullmatch(r"\[(?:\\[\s\S]|[^\]\\])*\]", token):
        return _character_class(token[1:-1], wide)
    if token.startswith("(?") and token.endswith(">"):
        return "("
    if token in ("{", "}", "]"):
        return escape(token)
    if _is_shorthand(token):
        return _character_class(token, wide)
    if token in (r"\A", r"\z", r"\Z"):
        return "^" if token == r"\A" else "$"
    if token != r"\b" and (token[0] == "\\" or (len(token) == 1 and not token.isprintable())):
        return _character(token)
    return token


def _character_class(body: str, wide: bool) -> str:
    negated = body.startswith("^")
    items = _CLASS_ITEM.findall(body.removeprefix("^"))[::-1]
    if not items:
        return "(?s:.)" if negated else r"[^\x{0}-\x{10ffff}]"
    if not negated and any({f"\\{name}", f"\\{name.upper()}"} <= set(items) for name in "dws"):
        return "(?s:.)"
    parts = []
    while items:
        item = items.pop()
        if _is_shorthand(item):
            parts.append((_WIDE if negated != wide else _NARROW)[item[1]])
        elif len(items) > 1 and items[-1] == "-" and not _is_shorthand(items[-2]):
            items.pop()
            parts.append(f"{_character(item)}-{_character(items.pop())}")
        else:
            parts.append(_character(item))
    return f"[{'^' * negated}{''.join(parts)}]"


def _is_shorthand(item: str) -> bool:
    return item[0] == "\\" and item[1:] in _NARROW


def _character(item: str) -> str:
    """Escapes that are not understood here are left for llguidance to take or to name."""
    if len(item) == 1 or (len(item) == 2 and not item[1].isalnum()):
        return escape(item[-1])
    if item[1:] in _CONTROLS:
        return escape(_CONTROLS[item[1]])
    if re.fullmatch(r"\\u[0-9a-fA-F]{4}(\\u[0-9a-fA-F]{4})?", item):
        return escape(json.loads(f'"{item}"'))
    if number := re.fullmatch(r"\\[ux]\{?([0-9a-fA-F]+)\}?", item):
        return f"\\x{{{int(number[1], 16):x}}}"
    return escape(chr(ord(item[2]) % 32)) if item[1] == "c" and len(item) == 3 else item


def escape(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
