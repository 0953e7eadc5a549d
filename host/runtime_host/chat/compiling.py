"""Trial compilations by llguidance, which need no model."""

import json

from runtime_host.executor.grammars import parser_limits

from .keywords import Schema

WHITESPACE = r" |\n{1,2}[ \t]{0,32}"


def json_source(schema: Schema, escapes: bool) -> str:
    r"""A rule for a schema that llguidance can take as it is. `escapes` allows \u, for control characters."""
    layout = {"whitespace_pattern": WHITESPACE, "json_allowed_escapes": 'nrbtf"\\' + "u" * escapes}
    return "%json " + json.dumps({"x-guidance": layout, **schema}, ensure_ascii=False)


def compile_error(rule: str) -> str:
    """Why llguidance cannot compile it, if it cannot. Other threads run meanwhile."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=parser_limits())
    if not failed:
        return ""
    lines = messages[0].splitlines()  # A fault in a regular expression is named after a drawing of its place.
    line = next((line for line in lines if line.startswith("error: ")), lines[0])
    return line.split("): ", 1)[-1].removeprefix("error: ").removeprefix("failed to compile JSON schema: ")[:300]
