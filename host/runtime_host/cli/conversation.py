"""The turns of `runtime-host run`, and how a reply is printed."""

import base64
import mimetypes
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import COUNT
from .output import harmless, note

if TYPE_CHECKING:
    from runtime_host.chat import Choice, Usage
    from runtime_host.chat.local import LocalModel

SETTINGS: dict[str, dict[str, Any]] = {
    "max_tokens": {**COUNT, "help": "The most tokens in a reply. By default, as many as the context holds."},
    "temperature": {
        "type": click.FloatRange(0, 2),
        "metavar": "T",
        "help": "0 always takes the likeliest token. By default, the model's own, or else 0.8.",
    },
    "top_p": {"type": click.FloatRange(0, 1), "metavar": "P", "help": "Keep the likeliest tokens, up to this share."},
    "top_k": {"type": click.IntRange(min=0), "metavar": "N", "help": "Keep this many of the likeliest tokens."},
    "min_p": {
        "type": click.FloatRange(0, 1),
        "metavar": "P",
        "help": "Keep the tokens that are at least this fraction as likely as the likeliest.",
    },
    "seed": {"type": click.INT, "metavar": "N", "help": "Make sampled replies repeatable. -1 takes a fresh seed."},
    "reasoning_effort": {
        "type": click.Choice(["none", "minimal", "low", "medium", "high", "xhigh"]),
        "metavar": "LEVEL",
        "help": "none, minimal, low, medium, high or xhigh. By default, the template's own.",
    },
}
"""Each is a field of a request, a flag of `run`, and a name for /set."""

Message = dict[str, Any]


def image_part(file: Path) -> Message:
    """It holds the file's content, so that a conversation can be saved."""
    from runtime_host.chat.images import Image
    from runtime_host.chat.pixels import decode
    from runtime_host.spec import HostError

    try:
        decode(content := Image.of(file).source)
    except ValueError as error:
        raise HostError(f"{file} cannot be used as an image: {error}.") from error
    url = f"data:{mimetypes.guess_type(file)[0] or ''};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass
class Conversation:
    model: "LocalModel"
    settings: dict[str, Any]
    system: str | None = None
    stats: bool = False
    images: list[Message] = field(default_factory=list)
    """Those for the next message."""
    turns: list[Message] = field(default_factory=list)
    """A user's message and its reply, in turn."""
    tokens: int = 0
    """How much of the context the last exchange took."""

    @property
    def messages(self) -> list[Message]:
        return [{"role": "system", "content": self.system}, *self.turns] if self.system else self.turns

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return self.model.interactive_sampling()

    def illustrated(self, text: str) -> Any:
        """The content of a new message, which uses up the images."""
        images, self.images = self.images, []
        return [*images, {"type": "text", "text": text}] if images else text

    def ask(self, content: Any) -> None:
        """Print the reply, and add the exchange. One that fails or is interrupted is not added."""
        question = {"role": "user", "content": content}
        settings = self.defaults | {name: value for name, value in self.settings.items() if value is not None}
        reply = _Printer()
        with closing(reply), closing(self.model.stream_chat([*self.messages, question], **settings)) as pieces:
            usage = reply.show(pieces)
        if reply.cut and "constraint" not in settings:
            note(self._why_cut(usage))
        if self.stats:
            note(reply.figures(usage))
        if reply.cut and "constraint" in settings:
            from runtime_host.spec import HostError

            raise HostError(f"{self._why_cut(usage)} It is incomplete, so it may not fit the schema.")
        self.turns += [question, {"role": "assistant", "content": reply.text}]
        self.tokens = usage.prompt_tokens + usage.completion_tokens

    def _why_cut(self, usage: "Usage") -> str:
        if usage.completion_tokens == self.settings.get("max_tokens"):
            return f"The reply was cut at its limit of {usage.completion_tokens:,} tokens."
        return f"The reply was cut, because the context of {self.model.info.context:,} tokens is full."


class _Printer:
    """Reasoning goes to standard error, so that a pipe gets only the answer, and gets it exactly."""

    def __init__(self) -> None:
        self.text, self.cut = "", False
        self._thinking = self._ended = False
        self._began, self._first = time.perf_counter(), 0.0
        self._shown = harmless if sys.stdout.isatty() else str

    def show(self, pieces: Generator["Choice", None, "Usage"]) -> "Usage":
        while True:
            try:
                self._add(next(pieces))
            except StopIteration as end:
                self._ended = True
                usage: Usage = end.value
                return usage

    def close(self) -> None:
        if self._thinking:
            click.echo(err=True)
        if self.text or self._ended:
            click.echo()

    def figures(self, usage: "Usage") -> str:
        made, seconds = usage.completion_tokens, time.perf_counter() - self._began
        return (
            f"{usage.prompt_tokens:,} tokens in ({usage.cached_tokens:,} cached), {made:,} out; "
            f"the first after {self._first:.2f} s; {made / seconds:,.1f} tok/s in all"
        )

    def _add(self, piece: "Choice") -> None:
        self._first = self._first or time.perf_counter() - self._began
        if piece.reasoning or (self._thinking and piece.text):
            click.secho(harmless(piece.reasoning) + "\n\n" * bool(piece.text), nl=False, err=True, dim=True)
            self._thinking = not piece.text
        click.echo(self._shown(piece.text), nl=False, color=True)  # Else click would strip escape codes in a pipe.
        self.text += piece.text
        self.cut = piece.finish_reason == "length"
