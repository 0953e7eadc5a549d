"""One lane's place in its grammar: which tokens may come next, and next after any drafts."""

from collections.abc import Sequence

import numpy as np

from runtime_host.spec import LONGEST_NUMBER, Generation, Ints

from .grammars import Grammar, mask_of, reason


class Guide:
    """The matcher runs ahead through drafts, and goes back only for those that were wrong.

    A mask depends on the tokens before it and on nothing else, so drafts and resuming change none.
    """

    def __init__(self, grammar: Grammar, generation: Generation, reply: Sequence[int]) -> None:
        self._grammar, self._lexicon = grammar, grammar.lexicon
        self._shuns_ends = self._lexicon.end_tokens.isdisjoint(generation.stop_tokens)
        self._tokens = list(reply)
        """The reply, then the drafts that the matcher has taken."""
        self._known = len(reply)
        self._has_failed, self._reason = False, ""
        self._replay()
        first = self._next_mask()
        self._masks: list[Ints | None] = [self._lexicon.ends if first is None else first]
        """For the token after the reply, and after each of those drafts. None where the grammar is complete."""

    @property
    def complete(self) -> bool:
        return self._masks[0] is None

    @property
    def error(self) -> str | None:
        """If there is one, the next mask allows nothing."""
        return f"The grammar failed: {self._reason}" if self._masks[0] is self._lexicon.nothing else None

    def mask_after(self, drafts: Sequence[int]) -> Ints | None:
        """None if the reply cannot go on that way: a draft is not allowed, or ends it."""
        for depth, token in enumerate(drafts):
            at = self._known + depth
            if at < len(self._tokens):
                if self._tokens[at] == token:
                    continue
                self._matcher.rollback(len(self._tokens) - at)
                del self._tokens[at:], self._masks[depth + 1 :]
            mask = self._masks[depth]
            if mask is None or not _has(mask, token):
                return None
            self._tokens.append(token)
            ended = token in self._lexicon.end_tokens
            self._matcher.consume_token(token)
            self._masks.append(None if ended else self._next_mask())
        return self._masks[len(drafts)]

    def worth_drafting(self, drafts: Sequence[int]) -> bool:
        """Whether a token could follow them. A matcher that has failed is dear to mend, so it takes no more drafts."""
        return (
            not self._has_failed and drafts[-1] not in self._lexicon.end_tokens and self.mask_after(drafts) is not None
        )

    def forced_after(self, drafts: Sequence[int]) -> int | None:
        """The only token that can follow them, if there is just one."""
        mask = self.mask_after(drafts)
        if mask is None or np.count_nonzero(mask) != 1:
            return None
        index = int(mask.nonzero()[0][0])
        word = int(mask[index]) & 0xFFFFFFFF
        return index * 32 + word.bit_length() - 1 if word.bit_count() == 1 else None

    def accept(self, token: int) -> None:
        """Add a token that its mask allowed to the reply."""
        self.mask_after((token,))
        self._known += 1
        del self._masks[0]

    def _replay(self) -> None:
        self._matcher = self._grammar.matcher()
        self._matcher.consume_tokens(self._tokens)

    def _next_mask(self) -> Ints | None:
        mask = self._ask()
        if self._matcher.is_error():  # The fault may be another lane's, through the lexer that they share.
            self._has_failed = True
            self._grammar.renew()
            self._replay()
            mask = self._ask()
        if self._matcher.is_error():
            self._reason = reason(self._matcher)
            return self._lexicon.nothing
        return mask if mask is None else self._narrow(mask)

    def _ask(self) -> Ints | None:
        return None if self._matcher.is_stopped() else mask_of(self._matcher)

    def _narrow(self, mask: Ints) -> Ints:
        """Apply `ignore_eos` and the bound on numbers, neither of which takes away the last choice."""
        lexicon, last = self._lexicon, self._tokens[-LONGEST_NUMBER:]
        if len(last) == LONGEST_NUMBER and all(_has(lexicon.digits, token) for token in reversed(last)):
            others = mask & ~lexicon.digits
            if others.any() and not (mask & lexicon.letters).any():
                mask = others
        if self._shuns_ends and (others := mask & ~lexicon.ends).any():
            mask = others
        return mask


def _has(mask: Ints, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)
