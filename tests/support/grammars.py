"""Runs a grammar rule through llguidance a byte at a time, with no model."""

from llguidance import LLMatcher, LLTokenizer

BYTES = LLTokenizer("byte")


def matcher_for(rule):
    matcher = LLMatcher(BYTES, f"start: {rule}", log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def judge(rule):
    """A function that says whether the rule matches a whole text."""
    first = matcher_for(rule)

    def accepts(text):
        matcher = first.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts
