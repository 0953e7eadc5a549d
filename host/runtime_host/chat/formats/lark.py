"""Write a grammar in llguidance's dialect of Lark, a rule at a time."""

import re
from collections.abc import Iterable

from ..schemas import literal
from .catalogue import exactly
from .markers import Markers

ANY = "/(?s:.*)/"
GAP = r"(?:[\r\n]{0,2}[ \t]{0,32})"
"""The white space that a model may put between the parts of a call. It is bounded, so no reply is lost in it."""
GAP_PLACE = re.compile(r"\s+|(?<=[{\[])\s*|(?=[}\]])|^(?=[{\[])")


def either(bodies: Iterable[str]) -> str:
    return f"({' | '.join(bodies)})"


def without(start: str, text: str = ANY) -> str:
    """A terminal for a `text` that does not begin with the terminal `start`."""
    return f"({text} & ~({start} {ANY}))"


class Lark:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, so that a rule can refer to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body.strip() or literal('')}")

    def rule(self, body: str, prefix: str = "r", options: str = "") -> str:
        if (key := (prefix, options, body)) not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def is_terminal(self, expression: str) -> bool:
        """`expression` is one name or one literal."""
        return expression[0] in 'T"'

    @property
    def gap(self) -> str:
        return self.terminal(f"/{GAP}/")

    def loosely(self, text: str) -> str:
        """Like `text`, but its white space may vary, and there may be some beside its brackets."""
        parts = []
        for part in self.markers.split(text):
            if isinstance(part, int):
                parts.append(self._sequence([part]))
            else:
                parts.append(self.terminal(f"/{GAP.join(map(exactly, GAP_PLACE.split(part)))}/"))
        return " ".join(parts)

    def text(self, text: str) -> str:
        """Fixed text, in which markers are their tokens."""
        return self._sequence(self.markers.split(text))

    def through(self, end: str, before: str = ANY, trigger: int | None = None) -> str:
        """Text that meets the terminal `before`, then `end`. Once `trigger` letters of `end` have come, all must."""
        first, *rest = self.markers.split(end)
        if isinstance(first, int):
            return f"{self.terminal(before)} {self._sequence([first, *rest])}"
        if rest and trigger is None:  # The text may hold `first`, so only the token after it ends the text.
            return f"{self.terminal(f'{before} {literal(first)}')} {self._sequence(rest)}"
        lead = first[:trigger]
        return f"{self.lazy(before, literal(lead))} {self._sequence([first[len(lead) :], *rest])}"

    def lazy(self, before: str, end: str) -> str:
        """Two terminals as one, which stops at the first place where it can."""
        return self.rule(f"{self.terminal(before)} {end}", options="[lazy]")

    def _sequence(self, parts: Iterable[str | int]) -> str:
        return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in parts if part != "")
