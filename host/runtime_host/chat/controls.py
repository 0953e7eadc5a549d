"""Keep text that spells a control token from becoming that token.

Before the template runs, `defuse` breaks each such spelling with a secret run of digits, which survives trimming,
changes of case and JSON encoding. So every whole spelling in the rendered prompt is the template's own. `encode` gives
those secret names, mends the broken ones, and uses a twin tokenizer that knows control tokens only by their secret
names. The text is then split as any other text is, with no seam around the spelling.
"""

import re
import secrets
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .vocabulary import encode


class Controls:
    """The special tokens, and the other added tokens that the template writes, such as `<tool_call>`."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._ids = {
            entry.content: token
            for token, entry in self._added.items()
            if entry.content.strip() and (entry.special or entry.content in template)
        }
        self._mark = str(10**30 + secrets.randbelow(10**30))
        self._names = {spelling: f"\ue000{secrets.token_hex()}" for spelling in self._ids}
        spellings = sorted(self._ids, key=lambda spelling: (spelling[0], -len(spelling)))
        starts = (
            f"{re.escape(first)}(?={'|'.join(re.escape(spelling[1:]) for spelling in group)})"
            for first, group in groupby(spellings, key=lambda spelling: spelling[0])
        )
        self._start = re.compile("|".join(starts) or "(?!)")
        self._whole = re.compile(f"(?:{'|'.join(map(re.escape, spellings))})(?!{self._mark})")

    def defuse(self, text: str) -> str:
        return self._start.sub(rf"\g<0>{self._mark}", text)

    def defuse_all(self, value: Any) -> Any:
        """Every string and key in a JSON value."""
        if isinstance(value, dict):
            return {self.defuse_all(key): self.defuse_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.defuse_all(item) for item in value]
        return self.defuse(value) if isinstance(value, str) else value

    def mend(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        if self._mark not in text:
            return list(encode(self._tokenizer, text).ids)
        twin, meanings = self._twin
        renamed = self.mend(self._whole.sub(lambda match: self._names[match[0]], text))
        return [token for found in encode(twin, renamed).ids for token in meanings.get(found, (found,))]

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """The twin, and the real tokens for each of its ids that means something else."""
        real = self._tokenizer
        twin = Tokenizer(real.model)
        twin.normalizer, twin.pre_tokenizer = real.normalizer, real.pre_tokenizer
        entries = {
            token: AddedToken(self._names[entry.content], lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False)
            if entry.content in self._names
            else entry
            for token, entry in self._added.items()
        }
        twin.add_tokens(list(entries.values()))
        # A model whose own vocabulary holds a control token may reach it from plain text. Spell that out by letters.
        meanings = {
            token: [piece.id for letter in spelling for piece in real.model.tokenize(letter)]
            for spelling, token in self._ids.items()
            if real.model.token_to_id(spelling) == token
        }
        twin_ids = {entry.content: token for token, entry in twin.get_added_tokens_decoder().items()}
        return twin, meanings | {twin_ids[entry.content]: [token] for token, entry in entries.items()}
