"""Texts, and pairs of them, as the Passages that an Engine embeds. None is cut unless its request says so."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Encoding

from runtime_host.spec import Passage

from .checked import RequestError
from .model import Model
from .vocabulary import encode, encode_all

MOST_TOKENS = 2**22
"""In one request."""
_TOKENS_AT_ONCE = 2**17
"""The tokenizer takes hundreds of bytes for each."""


class Passages:
    def __init__(self, model: Model, param: str, limit: int, truncate: bool, prompt: str) -> None:
        assert model.info.vectors
        self._model, self._tokenizer, self._lower = model, model.vocabulary.tokenizer, model.info.vectors.lower_case
        self._param, self._limit, self._truncate, self._prompt = param, limit, truncate, prompt
        self.tokens = 0
        """In all that it has made."""

    def of_tokens(self, lists: Iterable[list[int]]) -> Iterator[Passage]:
        for index, tokens in enumerate(lists):
            self._model.check_tokens(tokens, f"{self._param}[{index}]")
            self._check(index, len(tokens))
            yield self._passage(index, tokens[: self._limit])

    def of_texts(self, texts: Sequence[str]) -> Iterator[Passage]:
        own = encode(self._tokenizer, self._worded(self._prompt), True).ids if self._prompt else []
        prompt = len(own) - (bool(own) and own[-1] in self._model.vocabulary.special)
        for index, encoding in self._encodings([self._worded(self._prompt + text) for text in texts], special=True):
            tokens, _ = self._fitted(index, encoding, len(encoding), None)
            yield self._passage(index, tokens, prompt=min(prompt, len(tokens) - 1))

    def of_pairs(self, query: str, documents: Sequence[str], each: int | None) -> Iterator[Passage]:
        """`each` is the most tokens to keep of a document."""
        asked = encode(self._tokenizer, self._worded(self._prompt + query))
        for index, document in self._encodings([*map(self._worded, documents)], special=False):
            pair = self._tokenizer.post_process(asked, document)
            yield self._passage(index, *self._fitted(index, pair, len(asked), each))

    def _worded(self, text: str) -> str:
        """Of a text that is far too long, only enough to show that, or to cut it to size."""
        size = 16 * self._limit
        while size < len(text) and len(encode(self._tokenizer, text[:size])) <= 2 * self._limit:
            size *= 4
        return text[:size].lower() if self._lower else text[:size]

    def _encodings(self, texts: Sequence[str], special: bool) -> Iterator[tuple[int, Encoding]]:
        step = -(-_TOKENS_AT_ONCE // self._limit)
        for start in range(0, len(texts), step):
            yield from enumerate(encode_all(self._tokenizer, texts[start : start + step], special), start)

    def _fitted(self, index: int, encoding: Encoding, first: int, most_second: int | None) -> tuple[list[int], int]:
        """The tokens, and how many are of the second type. Special ones stay, and the longer of a pair is cut first."""
        tokens, types = encoding.ids, encoding.type_ids
        if len(tokens) <= self._limit and most_second is None:
            return tokens, sum(types)
        own = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
        special, one, other = len(tokens) - len(own), own[:first], own[first:]
        second = len(other[:most_second])
        self._check(index, special + len(one) + second)
        if (room := self._limit - special) < encoding.n_sequences:
            raise RequestError(f"A limit of {self._limit} tokens leaves no room for text.", "truncate_prompt_tokens")
        first = min(len(one), max(room - second, (room + (len(one) > second)) // 2))
        cut = {*one[first:], *other[min(second, room - first) :]}
        kept = [at for at in range(len(tokens)) if at not in cut]
        return [tokens[at] for at in kept], sum(types[at] for at in kept)

    def _check(self, index: int, tokens: int) -> None:
        if tokens > self._limit and not self._truncate:
            param, size = f"{self._param}[{index}]", tokens if tokens <= 2 * self._limit else f"over {2 * self._limit}"
            it = f"With the query, {param}" if self._param == "documents" else param
            message = f"{it} has {size} tokens, and the model reads {self._limit}. Shorten it, or set truncate to true."
            raise RequestError(message, param, "context_length_exceeded")

    def _passage(self, index: int, tokens: list[int], second: int = 0, prompt: int = 0) -> Passage:
        if not tokens:
            raise RequestError(f"{self._param}[{index}] has no tokens.", f"{self._param}[{index}]")
        self.tokens += len(tokens)
        if self.tokens > MOST_TOKENS:
            raise RequestError(f"A request may have {MOST_TOKENS} tokens in all.", self._param, "limit_exceeded")
        return Passage(array("i", tokens), second, prompt)
