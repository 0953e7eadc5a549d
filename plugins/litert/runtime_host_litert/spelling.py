"""The contract speaks in tokens, and the library takes and gives only text."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from runtime_host.spec import Unsupported

LONGEST_CHARACTER = 4


class Speller:
    def __init__(self, library: Any) -> None:
        self._read: Callable[[str], list[int]] = library.tokenize
        self._write: Callable[[Sequence[int]], str] = library.detokenize
        self.tokens = lru_cache(1 << 16)(self._tokens)

    def pieces(self, tokens: Sequence[int], start: int, end: int) -> tuple[list[str], int]:
        """Texts that the library reads, one by one, as exactly the tokens from `start`; and where those stop.

        A user's text that spells a control token is cut in two, and so stays text. They stop short of `end` if that is
        inside a character.
        """
        texts, stop = [], end
        while start < stop:
            wanted = [*tokens[start:stop]]
            read = self._read(text := self._write(wanted))
            if read == wanted and self._begins_text(tokens, stop):
                texts.append(text)
                start, stop = stop, end
            else:
                same = next((at for at, (a, b) in enumerate(zip(read, wanted, strict=False)) if a != b), len(read))
                stop = min(stop - 1, start + same + LONGEST_CHARACTER)
        if start < end == len(tokens):
            raise Unsupported(
                f"LiteRT-LM takes only text, and no text gives the prompt's tokens from position {start}."
            )
        return texts, start

    def _begins_text(self, tokens: Sequence[int], at: int) -> bool:
        openings = ([*tokens[at : at + count]] for count in range(1, LONGEST_CHARACTER + 1))
        return at == len(tokens) or any(self._read(self._write(opening)) == opening for opening in openings)

    def _tokens(self, text: str) -> Sequence[int]:
        """Tokens for a part of a reply. It is nearly always one token's text, so this finds the one that was drawn."""
        for lead in "", "\n":  # SentencePiece may add a space to the start of a text.
            before = self._read(lead)
            tokens = self._read(lead + text)[len(before) :]
            if self._write([*self._read("\n"), *tokens]) == self._write(self._read("\n")) + text:
                break
        return tokens
