"""What a request gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Logprob(NamedTuple):
    token: int
    piece: bytes
    """The token's own bytes, which may be only a part of a character."""
    logprob: float | None
    """None for the first token of an echoed prompt."""
    alternatives: tuple["Logprob", ...] = ()
    offset: int = 0
    """Where the token starts in its choice's text, in characters."""


@dataclass(slots=True)
class Choice:
    """One reply; in a stream, what has been added to it since it was last seen."""

    index: int
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    """Each prompt counts once, whatever `n` is, and with its cached part."""
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text
