"""Turn one job's tokens into one choice's text."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime_host.serving import Token
from runtime_host.spec import Finish, Generation

from .events import Choice, Logprob
from .stops import Stops
from .vocabulary import Detokenizer, Vocabulary

LEAD_IN = 8
"""Enough of a prompt's last tokens to know whether a text has begun, and any character left unfinished."""


class Prompt(NamedTuple):
    tokens: list[int]
    continued: bool = False
    """The reply goes on with the prompt's text, where a chat's starts a text of its own."""
    echo: str = ""
    offsets: Sequence[int] = ()
    """If the prompt is echoed, where each of its tokens starts in `echo`."""


class Writer:
    def __init__(
        self, index: int, prompt: Prompt, generation: Generation, stops: Sequence[str], vocabulary: Vocabulary
    ) -> None:
        self.prompt, self.generation = prompt, generation
        self.unread = Choice(index, prompt.echo)
        self.tokens = 0
        """How many it has used: none after the one that completed a stop string."""
        self._piece = vocabulary.piece
        self._stops = Stops(stops)
        self._length = len(prompt.echo)
        self._scored = 0
        self._detokenizer = Detokenizer(vocabulary)
        for token in prompt.tokens[-LEAD_IN:] if prompt.continued else ():
            self._detokenizer.add(token)
        if self.scores_prompt:
            self.score([(prompt.tokens[0], None, ())])

    @property
    def scores_prompt(self) -> bool:
        return bool(self.prompt.offsets) and self.generation.alternatives is not None

    def score(self, scores: Sequence[Token]) -> None:
        for token in scores:
            self._report(token, self.prompt.offsets[self._scored])
            self._scored += 1

    def write(self, tokens: Sequence[Token], finish: str | None) -> None:
        """Tokens are taken one at a time, so that nothing depends on how ticks grouped them."""
        for token in tokens:
            self.tokens += 1
            if self.generation.alternatives is not None:
                self._report(token, self._length)
            if token[0] not in self.generation.stop_tokens and self._show(self._detokenizer.add(token[0])):
                return
        if finish and not self._show(self._detokenizer.flush()):
            self.unread.text += self._stops.held
            self.unread.finish_reason = finish

    def take(self) -> Choice:
        choice, self.unread = self.unread, Choice(self.unread.index)
        return choice

    def _show(self, text: str) -> bool:
        self._length += len(text)
        shown, stopped = self._stops.add(text)
        self.unread.text += shown
        if stopped:
            self.unread.finish_reason = Finish.STOP.value
        return stopped

    def _report(self, drawn: Token, offset: int) -> None:
        token, logprob, likeliest = drawn
        alternatives = tuple(Logprob(other, self._piece(other), value) for other, value in likeliest)
        self.unread.logprobs.append(Logprob(token, self._piece(token), logprob, alternatives, offset))
