"""What the `embed` hook takes and gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .errors import HostError


class Vectors(NamedTuple):
    """Of an Engine that embeds or reranks: what it gives, and how the host is to word its texts."""

    dimensions: int
    """A reranker has one, which is the score."""
    normalised: bool = False
    """Whether each has a length of 1, as it then does again once a request has shortened it."""
    prompts: Mapping[str, str] = {}
    """What a request may have put before its texts, by name."""
    default_prompt: str = ""
    lower_case: bool = False


class Passage(NamedTuple):
    """One text, or a query and a document joined, with the tokenizer's special tokens."""

    tokens: Sequence[int]
    second: int = 0
    """How many of the last tokens are of the second type, in a model that tells a pair's parts apart so."""
    prompt: int = 0
    """How many of the first tokens are the prompt's, which some models leave out of their pooling."""


def check_passages(passages: Sequence[Passage], context: int, vocabulary: int) -> None:
    """Raise HostError for those that `embed` must refuse."""
    if not passages:
        raise HostError("There is nothing to embed.")
    for tokens, second, prompt in passages:
        if not (0 < len(tokens) <= context and 0 <= second <= len(tokens) and 0 <= prompt < len(tokens)):
            raise HostError(f"A passage needs 1 to {context} tokens, and one at least besides its prompt.")
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise HostError(f"A passage needs token ids below {vocabulary}.")
