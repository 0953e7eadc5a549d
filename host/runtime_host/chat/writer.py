"""Turn one job's tokens into one choice's reasoning, text and calls."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from runtime_host.serving import Token
from runtime_host.spec import LEAST_STAND_IN, Finish, Generation, Media, Probe

from .draft import Draft
from .events import Choice, Logprob
from .formats.layout import Layout
from .formats.parser import Parser
from .stops import IndentStop, Stops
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
    boundaries: Sequence[int] = ()
    """See `Job.boundaries`."""
    probe: Probe | None = None
    tiles: Sequence[tuple[int, Media]] = ()


class Output(NamedTuple):
    """The fields of a Request that decide what is shown of a reply's tokens."""

    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    include_reasoning: bool = True
    n_indent: int = 0
    t_max_predict_ms: int = 0


DEFAULT_OUTPUT = Output()


class Writer:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        generation: Generation,
        stops: Sequence[str],
        vocabulary: Vocabulary,
        layout: Layout | None = None,
        output: Output = DEFAULT_OUTPUT,
    ) -> None:
        self.prompt, self.generation = prompt, generation
        self.drawn: list[Token] = []
        """Those that it has used: none after the one that completed a stop string."""
        self.scores: list[Token] = []
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.time_limit = output.t_max_predict_ms / 1000
        self.timed_out = False
        """The clock ended it, so a replay must be told where to stop."""
        self._deadline: float | None = None
        self._output = output
        self._indent_stop = IndentStop(output.n_indent) if output.n_indent else None
        self._vocabulary, self._piece = vocabulary, vocabulary.piece
        self._index, self._draft = index, Draft(index)
        self._plain: list[str] = []
        """Text that needs no parser skips the draft."""
        self._taken: list[str] = []
        self._logprobs: list[Logprob] = []
        self._parser = layout and Parser(layout, self._draft)
        self._add = self._parser.feed if self._parser else self._plain.append
        self._marks = layout.markers.by_token if layout else {}
        self._stop_strings = {
            form: stop for stop in stops for form in (stop, layout.markers.mark(stop) if layout else stop)
        }
        self._stops = Stops(list(self._stop_strings))
        self._stop_sequence: str | None = None
        self._length = len(prompt.echo)
        self._detokenizer = Detokenizer(vocabulary, show_special=not output.skip_special_tokens)
        for token in prompt.tokens[-LEAD_IN:] if prompt.continued else ():
            if token < LEAST_STAND_IN:  # The rows of an image have no text.
                self._detokenizer.add(token)
        if prompt.echo:
            (self._draft.add_text if layout else self._plain.append)(prompt.echo)
        if self.scores_prompt:
            self.score([(prompt.tokens[0], None, ())])

    @property
    def tokens(self) -> int:
        return len(self.drawn)

    @property
    def scores_prompt(self) -> bool:
        return bool(self.prompt.offsets) and self.generation.alternatives is not None

    @property
    def has_news(self) -> bool:
        return bool(self._plain or self._logprobs or self.finish_reason or self._draft)

    def score(self, scores: Sequence[Token]) -> None:
        for token in scores:
            self._report(token, self.prompt.offsets[len(self.scores)])
            self.scores.append(token)

    def write(self, tokens: Sequence[Token], finish: str | None) -> None:
        """Tokens are taken one at a time, so that nothing depends on how ticks grouped them."""
        if self.time_limit and tokens and self._deadline is None:
            self._deadline = time.monotonic() + self.time_limit
        for drawn in tokens:
            token = drawn[0]
            self.drawn.append(drawn)
            if self.generation.alternatives is not None:
                self._report(drawn, self._length)
            if token in self.generation.stop_tokens:
                self._stop_sequence = self._stop_strings.get(self._vocabulary.special.get(token, "")) or None
                if not self._output.include_stop_str_in_output:
                    continue
            if self._parser:
                self._parse(token, self._parser)
            else:
                self._show(self._detokenizer.add(token))
            if self.finish_reason:
                return
        if finish:
            self._show(self._detokenizer.flush())
            if not self.finish_reason:
                self._end(finish, self._stops.held)

    def take(self, merged: bool = False) -> list[Choice]:
        """What is new: one Choice if `merged`, else as many as keep the model's order."""
        choices = self._draft.take(merged) if self._parser else [Choice(self._index, "".join(self._plain))]
        self._taken += self._plain
        self._plain.clear()
        for choice in () if self._output.include_reasoning else choices:
            choice.reasoning = ""
        last = choices[-1]
        last.logprobs, self._logprobs = self._logprobs, []
        last.finish_reason, last.stop_sequence = self.finish_reason, self._stop_sequence
        return choices

    def whole(self) -> Choice:
        """All its reasoning, text and calls so far, taken or not."""
        choice = self._draft.whole() if self._parser else Choice(self._index, "".join(self._taken + self._plain))
        return choice if self._output.include_reasoning else replace(choice, reasoning="")

    def _parse(self, token: int, parser: Parser) -> None:
        was_thinking, mark = parser.thinking, self._marks.get(token)
        self._show(self._detokenizer.flush() + mark if mark else self._detokenizer.add(token))
        self.reasoning_tokens += was_thinking or parser.thinking

    def _show(self, text: str) -> None:
        self._length += len(text)
        if len(self.drawn) <= self.generation.min_tokens:
            shown, stop = text, None
        else:
            shown, stop = self._stops.add(text)
        if self._indent_stop and (end := self._indent_stop.find(shown)) is not None:
            self._end(Finish.LENGTH.value, shown[:end])
        elif stop:
            self._stop_sequence = self._stop_strings[stop]
            self._end(Finish.STOP.value, shown + stop if self._output.include_stop_str_in_output else shown)
        elif shown:
            self._add(shown)
            if self._deadline and "\n" in shown and time.monotonic() > self._deadline:
                self.finish_reason, self.timed_out = Finish.LENGTH.value, True

    def _end(self, finish: str, last_text: str) -> None:
        if last_text:
            self._add(last_text)
        if self._parser:
            self._parser.finish()
        called = self._parser and self._parser.called and finish == Finish.STOP
        self.finish_reason = "tool_calls" if called else finish

    def _report(self, drawn: Token, offset: int) -> None:
        token, logprob, likeliest = drawn
        alternatives = tuple(Logprob(other, self._piece(other), value) for other, value in likeliest)
        self._logprobs.append(Logprob(token, self._piece(token), logprob, alternatives, offset))
