"""Tell a marker's own token from text that only spells it.

Each such token is read as one lone surrogate, which decoded text never holds. Parsers and grammars then deal in strings
alone, whether a model's markers are special tokens, added tokens or plain text.
"""

import re
from collections.abc import Mapping

FIRST_MARK = 0xD800


class Markers:
    def __init__(self, tags: Mapping[str, int], spellings: str) -> None:
        """Mark those of a tokenizer's `tags` that occur in `spellings`."""
        used = sorted((tag for tag in tags if tag in spellings), key=len, reverse=True)
        self._marks = {tag: chr(FIRST_MARK + rank) for rank, tag in enumerate(used)}
        self._spelling = re.compile("|".join(map(re.escape, used)) or "(?!)")
        self._mark = re.compile(f"({'|'.join(self._marks.values()) or '(?!)'})")
        self._tags = {ord(mark): tag for tag, mark in self._marks.items()}
        self.by_token = {tags[tag]: mark for tag, mark in self._marks.items()}
        self._tokens = {mark: token for token, mark in self.by_token.items()}

    def __repr__(self) -> str:
        return f"Markers({ {self.spell(mark): token for token, mark in self.by_token.items()} })"

    def mark(self, text: str) -> str:
        return self._spelling.sub(lambda tag: self._marks[tag[0]], text)

    def spell(self, marked: str) -> str:
        return marked.translate(self._tags)

    def split(self, text: str) -> list[str | int]:
        """As runs of text and marker tokens."""
        return [self._tokens.get(part, part) for part in self._mark.split(self.mark(text)) if part]
