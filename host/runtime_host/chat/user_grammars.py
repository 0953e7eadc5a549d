"""Turns a grammar that a request brings, in GBNF or Lark, into the body of one rule."""

import re
import subprocess
import sys
from functools import lru_cache

from .checked import RequestError
from .gbnf import GbnfError, gbnf_to_lark, is_gbnf
from .grammars import DEADLINE_SECONDS

MAX_COMPILE_BYTES = 1 << 30
_TRIAL = f"""
import contextlib, resource, sys
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with contextlib.suppress(ValueError):
    resource.setrlimit(resource.RLIMIT_DATA, ({MAX_COMPILE_BYTES}, {MAX_COMPILE_BYTES}))
failed, messages = LLMatcher.validate_grammar_with_warnings(sys.stdin.read())
print(messages[0] if failed else "", end="")
"""
_OPTIONS = '%llguidance {"no_forcing": true}'
"""Otherwise llguidance works out all the text that is forced before each mask, and a grammar can force endless text."""
_STATEFUL_OPTION = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\n]*?\b(max_tokens|stop|temperature)[ \t]*=", re.MULTILINE)
"""These options need a matcher that cannot roll back, or a sampler that obeys the grammar."""


@lru_cache(maxsize=64)
def grammar_rule(source: str, param: str) -> str:
    """It waits for a trial compilation, so call it off the event loop."""
    try:
        lark = gbnf_to_lark(source) if is_gbnf(source) else source
    except GbnfError as error:
        raise RequestError(f"Cannot use {param}: {error}.", param) from None
    if option := _STATEFUL_OPTION.search(lark):
        raise RequestError(f"Cannot use {param}: the rule option {option[1]} is not supported.", param)
    # A grammar that compiles alone has balanced braces, so it cannot reach out of the block that holds it.
    lark = f"{_OPTIONS}\n{lark}\n"
    if problem := _compile_error(lark):
        raise RequestError(f"Cannot use {param} as {'GBNF' if is_gbnf(source) else 'Lark'}: {problem}", param)
    return f"%lark {{\n{lark}}}"


def _compile_error(lark: str) -> str:
    """Compiles in a process of its own, because llguidance cannot be interrupted and can overflow its stack."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-X", "utf8", "-c", _TRIAL],
            input=lark,
            capture_output=True,
            encoding="utf-8",
            timeout=DEADLINE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it took over {DEADLINE_SECONDS:g} seconds to compile."
    return "it is too large or too deeply nested." if trial.returncode else trial.stdout.partition("\n")[0][:300]
