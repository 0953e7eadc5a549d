"""Split a reply into reasoning, text and tool calls while it arrives."""

from collections.abc import Callable

import regex

from ..draft import Draft
from .arguments import VISIBLE, Arguments
from .catalogue import SPACE, Calls, Notation, Thinking, exactly, loosely
from .layout import Layout
from .reader import Reader, Reading
from .shapes import arguments_schema

NAME = r"[\w.:/-]{1,256}"
NEVER, NOT_NEWLINE = regex.compile("(?!)"), regex.compile("[^\n]")


class Parser:
    """Reads marked text. Whatever does not follow the format is text, so it never fails."""

    def __init__(self, layout: Layout, draft: Draft) -> None:
        self._layout, self._draft, self._reader = layout, draft, Reader()
        self._mark, self._spell = layout.markers.mark, layout.markers.spell
        self.thinking = False
        self.called = False
        """It has read a call, and is not inside another."""
        self._leftover: Callable[[str], None] | None = self._answer
        """Where undecided text goes if the reply ends now."""
        self._reading = self._reply()
        next(self._reading)

    def feed(self, text: str) -> None:
        self._reader.feed(text)
        next(self._reading)

    def finish(self) -> None:
        rest, calls = self._reader.rest, self._layout.calls
        in_head = calls and self._layout.tools and rest.lstrip().startswith(self._mark(calls.marker))
        if rest and self._leftover and not in_head:
            self._leftover(rest)

    def _answer(self, text: str) -> None:
        self._draft.add_text(self._spell(text))

    def _reason(self, text: str) -> None:
        self._draft.add_reasoning(self._spell(text))

    def _loosely(self, text: str) -> str:
        return loosely(self._mark(text))

    def _reply(self) -> Reading[None]:
        layout = self._layout
        if layout.thinking:
            yield from self._thought(layout.thinking)
        if layout.calls and layout.tools:
            yield from self._text_and_calls(layout.calls)
        self._leftover = self._answer
        yield from self._reader.before(NEVER, self._answer)

    def _thought(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        if not self._layout.in_thought and not (yield from reader.take(regex.compile(self._loosely(thinking.open)))):
            return
        self.thinking, self._leftover = True, self._reason
        yield from reader.take(regex.compile(exactly(thinking.label)))
        yield from reader.before(NOT_NEWLINE)
        yield from reader.past(regex.compile(SPACE + exactly(self._mark(thinking.close))), self._reason)
        self.thinking, self._leftover = False, None
        if self._layout.constraint:
            yield from reader.take(regex.compile(exactly(thinking.gap)))
        else:
            yield from reader.before(NOT_NEWLINE)

    def _text_and_calls(self, calls: Calls) -> Reading[None]:
        layout, reader = self._layout, self._reader
        schemas = {tool.name: arguments_schema(tool) for tool in layout.tools}
        arguments = Arguments(calls, layout.markers, reader, self._draft.add_arguments)
        names = "|".join(map(exactly, schemas)) if calls.bare else NAME
        after_name = self._loosely(calls.after_name + ("" if calls.notation is Notation.XML else "{"))
        head = f"{self._loosely(calls.before_name)}(?P<name>{names}){after_name}"
        opening = f"(?:{self._loosely(calls.marker)})?" if calls.bare else self._loosely(calls.opening)
        first, following = regex.compile(opening + head), regex.compile(self._loosely(calls.between) + head)
        own_id = f'(?:{self._loosely(calls.before_id)}\\w{{1,64}}")?' if calls.before_id else ""
        close, end = regex.compile(own_id + self._loosely(calls.close)), regex.compile(self._loosely(calls.end))
        while True:
            self._leftover = None if layout.must_call else self._answer
            found = yield from (reader.take(first) if layout.calls_only_lead else reader.past(first, self._answer))
            if not found:
                return
            self._leftover = None
            while found:
                self.called = False
                self._draft.add_call(found["name"])
                yield from arguments.read(schemas.get(found["name"], {}))
                self.called = True
                yield from reader.take(close)
                found = yield from reader.take(following)
            yield from reader.take(end)
            yield from reader.before(VISIBLE)
