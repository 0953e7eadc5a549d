"""Turns texts, and pairs of them, into the Passages that an Engine embeds.

An input that is longer than the model's window becomes several Passages, unless its request says to cut or refuse it.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product, takewhile
from typing import NamedTuple

from tokenizers import Tokenizer

from runtime_host.spec import Passage

from .checked import RequestError
from .model import Model
from .vocabulary import encode, encode_all

MOST_TOKENS = 2**22
"""In one request, over all its windows."""
BATCH_CHARACTERS = 2**17
"""How much text the tokenizer gets at once, because it needs hundreds of bytes for each token."""
RERANK_OVERLAP = 8
"""A document's windows overlap by one part in this many, so that a sentence on a boundary is whole in one of them."""

Tokens = Sequence[int]


class Truncation(NamedTuple):
    limit: int
    """The most tokens in a Passage, with the special ones."""
    truncate: bool | None
    """Whether a longer input is cut or refused. With None, it is split into windows."""
    keep_end: bool

    def cut(self, tokens: Tokens, count: int | None) -> Tokens:
        if count is None or count >= len(tokens):
            return tokens
        return tokens[len(tokens) - count :] if self.keep_end else tokens[:count]


class Windows(NamedTuple):
    """How one input was split. Its Passages are in the order of `lengths`, with `per_length` for each."""

    lengths: list[int]
    """The tokens in each window of the text, or of the query."""
    per_length: int = 1
    """The number of the document's windows."""


class Template(NamedTuple):
    """The special tokens that a tokenizer puts around a text or a pair."""

    before: Tokens = ()
    between: Tokens = ()
    after: Tokens = ()
    types: Tokens = (0, 0, 0)
    """The sum of the special tokens' type ids, and then the type id of each text."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, pair: bool) -> "Template":
        sample = encode(tokenizer, "a")
        whole = tokenizer.post_process(sample, sample if pair else None)
        own = [at for at, added in enumerate(whole.special_tokens_mask) if not added]
        ids, types = whole.ids, whole.type_ids
        between = ids[own[len(sample) - 1] + 1 : own[-len(sample)]]
        special_types = sum(types) - sum(types[at] for at in own)
        return cls(ids[: own[0]], between, ids[own[-1] + 1 :], (special_types, types[own[0]], types[own[-1]]))

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def fill(self, first: Tokens, second: Tokens = (), prompt: int = 0) -> Passage:
        tokens = array("i", [*self.before, *first, *self.between, *second, *self.after])
        second_type = self.types[0] + self.types[1] * len(first) + self.types[2] * len(second)
        return Passage(tokens, second_type, min(prompt, len(tokens) - 1))


class Passages:
    def __init__(self, model: Model, param: str, truncation: Truncation, prompt: str) -> None:
        assert model.info.vectors
        self._model, self._tokenizer, self._lower = model, model.vocabulary.tokenizer, model.info.vectors.lower_case
        self._param, self._truncation, self._prompt = param, truncation, prompt
        self._prompt_tokens = model.vocabulary.encode(self._cased(prompt)) if prompt else []
        self.tokens = 0
        """In all that it has made."""
        self.windows: list[Windows] = []
        """For each input so far."""

    def of_tokens(self, lists: Iterable[list[int]]) -> Iterator[Passage]:
        """Every window gets the special tokens, if the whole list has them."""
        usual = Template.of(self._tokenizer, pair=False)
        for index, tokens in enumerate(lists):
            self._model.check_tokens(tokens, f"{self._param}[{index}]")
            inner = tokens[len(usual.before) : len(tokens) - len(usual.after)]
            wrapped = [*usual.before, *inner, *usual.after] == tokens
            yield from self._single(index, usual, inner) if wrapped else self._single(index, Template(), tokens)

    def of_texts(self, texts: Sequence[str]) -> Iterator[Passage]:
        template = Template.of(self._tokenizer, pair=False)
        own = self._model.vocabulary.encode(self._cased(self._prompt), True) if self._prompt else []
        unpooled = len(own) - (bool(own) and own[-1] in self._model.vocabulary.special)
        for index, tokens in enumerate(self._tokenized(self._prompt + text for text in texts)):
            yield from self._single(index, template, tokens, unpooled)

    def of_pairs(
        self,
        query: str,
        documents: Sequence[str],
        max_query: int | None,
        max_document: int | None,
        max_windows: int | None,
    ) -> Iterator[Passage]:
        """Each window of the query meets each of a document's first `max_windows` windows."""
        template, truncation = Template.of(self._tokenizer, pair=True), self._truncation
        prompt, asked = self._split_prompt(next(self._tokenized([self._prompt + query])))
        asked = truncation.cut(asked, max_query)
        for index, tokens in enumerate(self._tokenized(documents)):
            document = truncation.cut(tokens, max_document)
            ones, others = [asked], [document]
            if not self._fits(index, template.size + len(prompt) + len(asked) + len(document)):
                # The longer of the two gives way first, as in the tokenizer's own truncation.
                room, length = self._room(template.size + len(prompt), 2) + len(prompt), len(prompt) + len(asked)
                share = min(length, max(room - len(document), (room + (length > len(document))) // 2))
                first = max(share - len(prompt), 1 if asked else 0)
                second = room - len(prompt) - first
                ones = self._split(asked, first)
                others = self._split(document, second, second // RERANK_OVERLAP)[:max_windows]
            self.windows.append(Windows([len(one) or 1 for one in ones], len(others)))
            for one, other in product(ones, others):
                yield self._counted(index, template.fill([*prompt, *one], other))

    def _single(self, index: int, template: Template, tokens: Tokens, unpooled: int = 0) -> Iterator[Passage]:
        prompt: Tokens = ()
        texts = [tokens]
        if not self._fits(index, template.size + len(tokens)):
            prompt, text = self._split_prompt(tokens)
            texts = self._split(text, self._room(template.size + len(prompt), 1))
        self.windows.append(Windows([*map(len, texts)]))
        for text in texts:
            yield self._counted(index, template.fill([*prompt, *text], prompt=unpooled))

    def _split(self, tokens: Tokens, size: int, overlap: int = 0) -> list[Tokens]:
        if self._truncation.truncate or len(tokens) <= size:
            return [self._truncation.cut(tokens, size)]
        return [tokens[start : start + size] for start in range(0, len(tokens) - overlap, size - overlap)]

    def _split_prompt(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        """The prompt's tokens and the text's. A token that spans both, such as a space and a word, is the text's."""
        shared = [*takewhile(lambda pair: pair[0] == pair[1], zip(self._prompt_tokens, tokens, strict=False))]
        return tokens[: len(shared)], tokens[len(shared) :]

    def _fits(self, index: int, tokens: int) -> bool:
        """Raises RequestError for an input that does not fit, if the request says to refuse those."""
        limit = self._truncation.limit
        if tokens > limit and self._truncation.truncate is False:
            param, size = f"{self._param}[{index}]", tokens if tokens <= 2 * limit else f"over {2 * limit}"
            it = f"With the query, {param}" if self._param == "documents" else param
            advice = "Shorten it, leave out truncate to have it read in windows, or set truncate to true to cut it."
            message = f"{it} has {size} tokens, and the model reads {limit}. {advice}"
            raise RequestError(message, param, "context_length_exceeded")
        return tokens <= limit

    def _room(self, taken: int, texts: int) -> int:
        if (room := self._truncation.limit - taken) < texts:
            message = f"A limit of {self._truncation.limit} tokens leaves no room for text."
            raise RequestError(message, "truncate_prompt_tokens")
        return room

    def _counted(self, index: int, passage: Passage) -> Passage:
        if not passage.tokens:
            raise RequestError(f"{self._param}[{index}] has no tokens.", f"{self._param}[{index}]")
        self.tokens += len(passage.tokens)
        if self.tokens > MOST_TOKENS:
            raise RequestError(f"A request may have {MOST_TOKENS} tokens in all.", self._param, "limit_exceeded")
        return passage

    def _cased(self, text: str) -> str:
        return text.lower() if self._lower else text

    def _tokenized(self, texts: Iterable[str]) -> Iterator[Tokens]:
        """Without special tokens."""
        most = max(BATCH_CHARACTERS, 32 * self._truncation.limit)  # A text that fits the model stays in one piece.
        batch, size = list[str](), 0
        for text in chain(map(self._cased, texts), [None]):
            if text is None or size + len(text) > most:
                yield from (encoding.ids for encoding in encode_all(self._tokenizer, batch, False))
                batch, size = [], 0
            if text is not None and len(text) > most:
                yield self._tokenized_in_pieces(text, most)
            elif text is not None:
                batch.append(text)
                size += len(text)

    def _tokenized_in_pieces(self, text: str, most: int) -> Tokens:
        """It stops early when the rest of the text cannot change the outcome."""
        limit, truncate, keep_end = self._truncation
        tokens, start, enough = array("i"), 0, MOST_TOKENS if truncate is None else 2 * limit
        while start < len(text) and (keep_end or len(tokens) <= enough):
            end = start + most
            if end < len(text) and (space := text.rfind(" ", start + most // 2, end)) > 0:
                end = space
            tokens.extend(encode(self._tokenizer, text[start:end]).ids)
            start = end
        return tokens
