"""Text to tokens, and tokens back to text."""

import codecs
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer

from runtime_host.routing import explain
from runtime_host.spec import LoadError

from .checked import RequestError

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
TAG = re.compile(r"<.+>|\[.+\]")
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF_LETTER = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(PRINTABLE)))
}
"""A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100."""


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for a model folder."""
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")):
        raise LoadError(f"{folder} has no tokenizer.json.")
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        raise LoadError(f"Cannot read the tokenizer or config.json in {folder}: {explain(error)}") from error


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False, offsets: bool = False) -> Encoding:
    return encode_all(tokenizer, [text], add_special_tokens, offsets)[0]


def encode_all(
    tokenizer: Tokenizer, inputs: Sequence[str | tuple[str, str]], add_special_tokens: bool, offsets: bool = False
) -> list[Encoding]:
    """Texts, or pairs of them. Unlike `Tokenizer.encode`, this lets other threads run."""
    try:
        for each in inputs:
            (each if isinstance(each, str) else "".join(each)).encode()
    except UnicodeEncodeError:
        raise RequestError("The text holds a lone surrogate, which is not Unicode.") from None
    batch = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
    encodings: list[Encoding] = batch(inputs, add_special_tokens=add_special_tokens)
    return encodings


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token: entry.content for token, entry in added.items() if entry.special}
        self.tags = {
            entry.content: token for token, entry in added.items() if entry.special or TAG.fullmatch(entry.content)
        }
        """The added tokens that may be a format's markers."""
        self.piece = cache(self._piece)
        self._anchor = self.encode("a")

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def start_tokens(self) -> list[int]:
        """Those that the tokenizer puts before a text, such as a BOS."""
        tokens = self.encode("a", add_special_tokens=True)
        return tokens[: tokens.index(self._anchor[0])]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(encode(self.tokenizer, text, add_special_tokens).ids)

    def encode_fragment(self, text: str) -> list[int]:
        """As in the middle of a text, without the space that SentencePiece puts before a whole one."""
        for lead in ("", "\x01"):  # No vocabulary merges this control character with what follows it.
            tokens = self.encode(lead + text)[len(self.encode(lead)) :]
            if b"".join(map(self.piece, tokens)) == text.encode():
                return tokens
        return self.encode(text)

    def all_texts(self) -> list[str]:
        """Each token's text by id, as in the middle of a text. A special token has none."""
        head = len(self.tokenizer.decode(self._anchor))
        pairs = [[*self._anchor, token] for token in range(self.tokenizer.get_vocab_size())]
        return [text[head:] for text in self.tokenizer.decode_batch(pairs)]

    def _piece(self, token: int, first: bool = False) -> bytes:
        """A token's bytes. SentencePiece drops the space from a text's `first` token, so the rest follow an anchor."""
        before = [] if first else self._anchor
        head, whole = (self.tokenizer.decode(ids, skip_special_tokens=False) for ids in (before, [*before, token]))
        if "\ufffd" in whole:
            spelling = self.tokenizer.id_to_token(token) or ""
            if byte := BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if all(letter in BYTE_OF_LETTER for letter in spelling):
                return bytes(BYTE_OF_LETTER[letter] for letter in spelling)
        return str(whole[len(head) :]).encode()


class Detokenizer:
    """Decodes a token at a time, and holds the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary, show_special: bool = False) -> None:
        self._piece = vocabulary.piece
        self._hidden = {} if show_special else vocabulary.special
        self._held = b""
        self._first = True

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._held + self._piece(token, self._first)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held, self._first = data[used:], False
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")

    def whole(self, tokens: Iterable[int]) -> str:
        return "".join(map(self.add, tokens)) + self.flush()
