"""Split a reply into reasoning, text and tool calls while it arrives."""

from collections.abc import Callable, Iterable

import regex

from ..draft import Draft
from . import harmony
from .arguments import VISIBLE, Arguments
from .catalogue import END, NAME, SPACE, Calls, Thinking, exactly, head_pattern, loosely
from .layout import Layout
from .reader import Reader, Reading

NEVER, NOT_NEWLINE = regex.compile("(?!)"), regex.compile("[^\n]")


class Parser:
    """Reads marked text. Whatever does not follow the format is text, so it never fails."""

    def __init__(self, layout: Layout, draft: Draft) -> None:
        self._layout, self._draft, self._reader = layout, draft, Reader()
        self._mark, self._spell = layout.markers.mark, layout.markers.spell
        self._calls = layout.calls if layout.tools else None
        if self._calls:
            self._arguments = Arguments(self._calls, layout.markers, self._reader, draft.add_arguments)
        self.thinking = False
        self.called = False
        """It has read a call, and is not inside another."""
        self._leftover: Callable[[str], None] | None = self._answer
        """Where undecided text goes if the reply ends now."""
        self._trailer: regex.Pattern[str] | None = None
        """Matches the markers that are dropped if they end the answer."""
        self._held = ""
        """The end of the answer so far, which may be such markers."""
        self._reading = self._reply()
        next(self._reading)

    def feed(self, text: str) -> None:
        self._reader.feed(text)
        next(self._reading)

    def finish(self) -> None:
        rest = self._reader.rest
        in_head = self._calls and rest.lstrip().startswith(self._mark(self._calls.marker))
        if rest and self._leftover and not in_head:
            self._leftover(rest)
        self._release()

    def _answer(self, text: str) -> None:
        if self._trailer:
            text = self._held + text
            found = self._trailer.search(text, partial=True)
            end = found.start() if found else len(text)
            text, self._held = text[:end], text[end:]
        if text:
            self._draft.add_text(self._spell(text))

    def _release(self) -> None:
        """The answer has ended, so what is held is either the markers that may end it or its own text."""
        if self._held and self._trailer and not self._trailer.match(self._held):
            self._draft.add_text(self._spell(self._held))
        self._held = ""

    def _reason(self, text: str) -> None:
        self._draft.add_reasoning(self._spell(text))

    def _loosely(self, text: str) -> regex.Pattern[str]:
        return regex.compile(loosely(self._mark(text)))

    def _reply(self) -> Reading[None]:
        layout, head = self._layout, None
        if layout.channels:
            yield from self._messages()
        else:
            if layout.thinking:
                head = yield from self._thought(layout.thinking)
            if self._calls:
                yield from self._text_and_calls(self._calls, head)
        self._leftover = self._answer
        yield from self._reader.before(NEVER, self._answer)

    def _thought(self, thinking: Thinking) -> Reading[regex.Match[str] | None]:
        """Returns the head of a call, if that ended the thought."""
        reader, calls = self._reader, self._calls
        if not self._layout.in_thought and not (yield from reader.take(self._loosely(thinking.open))):
            return None
        self.thinking, self._leftover = True, self._reason
        close = exactly(self._mark(thinking.close))
        if not self._layout.resumed:
            if thinking.label:
                yield from reader.take(regex.compile(f"{exactly(thinking.label.rstrip())}(?=\n|{close})"))
            yield from reader.before(NOT_NEWLINE)
        end = f"(?P<close>{SPACE}{close})"
        if calls and calls.ends_thought:
            end += "|" + self._first_head(calls, calls.marker, known=True)
        found = yield from reader.past(regex.compile(end), self._reason)
        self.thinking, self._leftover = False, None
        if not found["close"]:
            return found
        if self._layout.constraint:
            yield from reader.take(regex.compile(exactly(thinking.gap)))
            return None
        if thinking.after_answer:
            markers = _any_of(exactly(self._mark(marker)) for marker in thinking.after_answer)
            self._trailer = regex.compile(rf"{markers}{{1,4}}{SPACE}\Z")
        yield from reader.take(self._loosely(thinking.before_answer))
        yield from reader.before(NOT_NEWLINE)
        return None

    def _head(self, calls: Calls, known: bool) -> str:
        """If `known`, it matches only the names of the request's tools."""
        name = f"(?P<name>{'|'.join(map(exactly, self._layout.schemas)) if known else NAME})"
        if calls.id_after_name:
            name += rf"(?:{loosely(self._mark(calls.before_id))}\w{{1,64}})?"
        heads = (head_pattern(self._mark(before), name, self._mark(after)) for before, after in calls.heads)
        return _any_of(heads) + self._arguments.opening

    def _first_head(self, calls: Calls, marker: str, known: bool) -> str:
        opening = (SPACE + exactly(self._mark(marker)) if marker else "") + loosely(self._mark(calls.start))
        return opening + self._head(calls, known)

    def _text_and_calls(self, calls: Calls, head: regex.Match[str] | None) -> Reading[None]:
        layout, reader = self._layout, self._reader
        markers = [calls.marker, ""] if calls.bare else layout.markers_of_calls
        first = regex.compile(
            _any_of(self._first_head(calls, marker, calls.bare or marker != calls.marker) for marker in markers)
        )
        between = _any_of(loosely(self._mark(form)) for form in calls.forms("between"))
        following = regex.compile(between + self._head(calls, calls.bare))
        own_id = regex.compile(rf'{loosely(self._mark(calls.before_id))}\w{{1,64}}"') if calls.before_id else NEVER
        while True:
            self._leftover = None if layout.must_call else self._answer
            head = head or (
                yield from reader.take(first) if layout.calls_only_lead else reader.past(first, self._answer)
            )
            if not head:
                return
            self._leftover = None
            while head:
                yield from self._call(head["name"])
                yield from reader.take(own_id)
                yield from self._take_any(calls.forms("close"))
                head = yield from reader.take(following)
            yield from self._take_any(calls.forms("end"))
            yield from reader.before(VISIBLE)

    def _call(self, name: str) -> Reading[None]:
        self._release()
        self.called = False
        self._draft.add_call(name)
        yield from self._arguments.read(self._layout.schemas.get(name, {}))
        self.called = True

    def _take_any(self, forms: list[str]) -> Reading[None]:
        """One at a time, so that a shorter form is not taken while a longer one is undecided."""
        for form in forms:
            if (yield from self._reader.take(self._loosely(form))):
                return

    def _messages(self) -> Reading[None]:
        """A reply in Harmony's format. It returns where something else than a message's header comes."""
        layout, reader = self._layout, self._reader
        end, header = regex.compile(exactly(self._mark(END))), regex.compile(harmony.header_pattern(layout.markers))
        opened = harmony.Header(is_reasoning=layout.in_thought) if layout.in_thought or not layout.thinking else None
        has_reasoned = False
        while True:
            self._leftover = None
            if not opened:
                if not (found := (yield from reader.take(header))):
                    return
                opened = harmony.read_header(self._spell(found[0]))
            if opened.function and self._calls and (yield from reader.take(self._loosely("{"))):
                yield from self._call(opened.function)
                yield from reader.before(header)
            else:
                self.thinking = opened.is_reasoning
                self._leftover = sink = self._reason if self.thinking else self._answer
                if self.thinking and has_reasoned:
                    sink("\n")
                has_reasoned |= self.thinking
                yield from reader.past(end, sink)
                self.thinking = False
            opened = None


def _any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"
