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
class CallPiece:
    """A tool call; in a stream, what has been added to it. Only its first piece has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    """A piece of JSON text."""


@dataclass(slots=True)
class Choice:
    """One reply; in a stream, what has been added to it, which the model made in the order reasoning, text, calls."""

    index: int
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    """One of "stop", "length" and "tool_calls"."""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)
    stop_sequence: str | None = None
    """The stop string that ended the reply, if one did."""


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    """Each prompt counts once, whatever `n` is, and with its cached part."""
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    """A part of `completion_tokens`."""


@dataclass(frozen=True)
class Reply:
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text
