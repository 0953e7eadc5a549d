"""Runs a grammar rule through llguidance a byte at a time, with no model."""

import jsonschema
import numpy as np
import referencing
from llguidance import LLMatcher, LLTokenizer

from runtime_host.executor.grammars import parser_limits

BYTES = LLTokenizer("byte")
MAX_WALK_BYTES = 4000
WEIGHTS = np.full(256, 0.02)
WEIGHTS[32:127] = 1
WEIGHTS[list(b'"[{,')] = 12
WEIGHTS[list(b"]}")] = 4
CLOSING_WEIGHTS = WEIGHTS.copy()
CLOSING_WEIGHTS[list(b'"]}')] = 500


def matcher_for(rule):
    matcher = LLMatcher(BYTES, f"start: {rule}", log_level=0, limits=parser_limits())
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def judge(rule):
    """A function that says whether the rule matches a whole text."""
    first = matcher_for(rule)

    def accepts(text):
        matcher = first.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts


def random_walks(first, count):
    """Texts that the masks allow and that end in time, or None for a walk on which the matcher failed."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        matcher, text = first.deep_copy(), bytearray()
        while len(text) < MAX_WALK_BYTES:
            if matcher.is_accepting() and (matcher.is_stopped() or generator.random() < 0.3):
                yield text.decode()
                break
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:256]
            if matcher.is_error():
                yield None
                break
            totals = np.cumsum(mask * (WEIGHTS if len(text) < 300 else CLOSING_WEIGHTS))
            if not totals[-1]:
                yield text.decode()
                break
            text.append(np.searchsorted(totals, generator.random() * totals[-1], side="right"))
            matcher.consume_token(text[-1])


def validator_for(schema):
    """Its registry is empty, so it fetches nothing."""
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return draft(schema, registry=referencing.Registry(), format_checker=draft.FORMAT_CHECKER)
