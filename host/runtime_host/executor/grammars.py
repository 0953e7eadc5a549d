"""Compiles grammars with llguidance, which is imported when the first one is wanted."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np

from runtime_host.spec import GrammarError, Ints

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_STRING}{{1,{most}}}" for most in (10, 16, 30)), f"{_STRING}+"]
"""Sets of tokens that a mask takes whole, untried, where a JSON string has room for the longest of them."""


def parser_limits() -> "LLParserLimits":
    """llguidance's defaults stop a reply at an object of 500 optional keys. These fit the largest schemas allowed."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=200_000,
        step_max_items=2_000_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=4_000_000,
        verbose_errors=False,
    )


class Lexicon:
    """A model's tokens, as grammars see them. A mask has a bit for each, as in `Draw.mask`."""

    def __init__(self, tokenizer: str, end_tokens: Collection[int], size: int) -> None:
        from llguidance import LLTokenizer

        try:  # llguidance keeps the GIL for each of these calls. Being two, they let a tick run between them.
            whole = LLTokenizer(tokenizer, n_vocab=size, eos_token=sorted(end_tokens) or None, slices=[])
            self._tokenizer = whole.with_slices(_SLICES)
        except ValueError as error:
            raise GrammarError(f"This model's tokenizer does not work with grammars: {error}") from error
        self.size = self._tokenizer.vocab_size
        self.end_tokens = frozenset(self._tokenizer.eos_tokens)
        self.nothing, self.ends = self._mask(()), self._mask(self.end_tokens)
        self.digits = mask_of(self.compile("start: /[0-9]+/"))
        self.letters = mask_of(self.compile("start: /[a-df-z]/"))
        """Those that cannot continue a number."""

    def compile(self, source: str) -> "LLMatcher":
        """Other threads run meanwhile. A matcher that has failed says so in `get_error`."""
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, source, log_level=0, limits=parser_limits())

    def _mask(self, tokens: Iterable[int]) -> Ints:
        bits = np.zeros((self.size // 32 + 1) * 32, np.bool_)  # As long as llguidance's, which have a spare bit.
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


class Grammar:
    """Its matchers share one lexer, which learns its states as they are met, so later lanes get their masks sooner."""

    def __init__(self, lexicon: Lexicon, source: str) -> None:
        self.lexicon, self._source = lexicon, source
        self.renew()
        mask_of(trial := self.matcher())
        if trial.is_error():
            raise GrammarError(reason(trial))

    def matcher(self) -> "LLMatcher":
        return self._first.deep_copy()

    def renew(self) -> None:
        """A lexer that has once outgrown its limits fails all who share it. This starts another."""
        self._first = self.lexicon.compile(self._source)


def mask_of(matcher: "LLMatcher") -> Ints:
    return np.frombuffer(matcher.compute_bitmask(), np.int32)


def reason(matcher: "LLMatcher") -> str:
    line = matcher.get_error().partition("\n")[0][:300]
    return "No token can continue it." if line == "NoExtensionBias" else line
