"""Read text that is still arriving.

A parser is a generator that yields when it needs more text. Patterns have a bounded length and only an undecided match
is kept, so the work is linear in the text and does not depend on how it was split.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from regex import Match, Pattern

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self._text, self._at = "", 0

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str) -> None:
        self._text, self._at = self.rest + text, 0

    def peek(self, pattern: Pattern[str]) -> Reading[Match[str] | None]:
        while (found := pattern.match(self._text, self._at, partial=True)) and found.partial:
            yield
        return found

    def take(self, pattern: Pattern[str]) -> Reading[Match[str] | None]:
        if found := (yield from self.peek(pattern)):
            self._at = found.end()
        return found

    def before(self, pattern: Pattern[str], sink: Sink | None = None) -> Reading[Match[str]]:
        """Move up to the next match, and give `sink` the text on the way as soon as it cannot be part of one."""
        while True:
            found = pattern.search(self._text, self._at, partial=True)
            start = found.start() if found else len(self._text)
            if sink and start > self._at:
                sink(self._text[self._at : start])
            self._at = start
            if found and not found.partial:
                return found
            yield

    def past(self, pattern: Pattern[str], sink: Sink | None = None) -> Reading[Match[str]]:
        found = yield from self.before(pattern, sink)
        self._at = found.end()
        return found
