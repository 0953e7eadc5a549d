"""Rules for a reply's calls, and for each place where they may begin.

llguidance's lexer takes the longest match and never goes back. So free text must be unable to spell the start of a
call: either a token begins the call, or the text is a lazy lexeme that ends with that start, or the start is banned.
"""

import re

from .argument_rules import CALL_ID, argument_rule
from .catalogue import SPACE, Calls, exactly, head_pattern, loosely
from .lark import ANY, Lark, either, without
from .layout import Layout

JSON_WORD = re.compile(r'"[^"]*"|\S')


class CallRules:
    def __init__(self, lark: Lark, layout: Layout, calls: Calls) -> None:
        self._lark, self._layout, self._calls = lark, layout, calls
        self._arguments = {
            tool.name: argument_rule(lark, calls, tool, layout.schemas[tool.name]) for tool in layout.tools
        }
        call = lark.rule(either(f"{self._head(name)} {arguments}" for name, arguments in self._arguments.items()))
        more = f"({self._forms('between')} {call})*" if layout.many_calls else ""
        last = ""
        if calls.text_after and not (layout.must_call or layout.constraint) and self._has_token(calls.marker):
            last = lark.terminal(ANY)
        elif layout.many_calls and (calls.end or calls.between[:1].isspace()):
            last = lark.terminal(r"/\n{0,2}/")
        self._rest = lark.rule(f"{more} {self._forms('end')} {last}")
        """All that follows the first call."""
        self._listed = lark.rule(f"{lark.loosely(calls.start)} {call} {self._rest}")
        """All that follows the marker."""

    def leading(self) -> str:
        """Calls with no text before them."""
        markers = [self._calls.marker, ""] if self._calls.bare else self._layout.markers_of_calls
        opening = either(self._marker(marker) for marker in markers if marker)
        return f"{opening}{'?' * ('' in markers)} {self._listed}"

    def after(self, text: str) -> str:
        """The terminal `text`, then calls."""
        own, *others = self._layout.markers_of_calls
        return either(
            [f"{self._lark.through(own, text)} {self._listed}", *(self._named(text, each) for each in others)]
        )

    def thought(self, close: str, after: str) -> str:
        """A thought that ends with `close` and the rule `after`, or with calls. It may also mention their markers."""
        lark, calls = self._lark, self._calls
        marker, *rest = lark.markers.split(calls.marker)
        if rest or isinstance(marker, str):
            closed = f"{lark.through(close)} {after}"
            return either([closed, self._named(ANY, calls.marker)]) if calls.ends_thought else closed
        closers = [f"<[{part}]>" for part in lark.markers.split(calls.close + calls.end) if isinstance(part, int)]
        free, marked = lark.reserve(), lark.reserve()
        head = self.any_head() if calls.ends_thought else None
        for name, text in ((free, ANY), (marked, without(head) if head else ANY)):
            options = [f"{lark.through(close, text)} {after}", f"{lark.through(calls.marker, text)} {marked}"]
            options += [f"{lark.terminal(text)} {closer} {free}" for closer in closers]
            lark.define(name, either([*options, self._listed] if name == marked and calls.ends_thought else options))
        return free

    def any_head(self) -> str | None:
        """A terminal for any call's head, up to its first token. None if a token comes first."""
        patterns = []
        for before, after in self._calls.heads:
            if not self._has_token(before := self._calls.start + before):
                names = f"(?:{'|'.join(map(exactly, self._arguments))})"
                first = self._lark.markers.split(after)[:1]
                patterns.append(head_pattern(before, names, "".join(part for part in first if isinstance(part, str))))
        return f"/{'|'.join(patterns)}/" if patterns else None

    def _named(self, text: str, marker: str) -> str:
        """The terminal `text`, then calls. Where `marker` is plain text, it begins one only before a tool's name."""
        lark, calls = self._lark, self._calls
        if self._has_token(marker + calls.start + calls.head("")):
            return f"{lark.through(marker, text)} {self._listed}"
        options = []
        for name, arguments in self._arguments.items():
            heads = (head_pattern(calls.start + before, self._name(name), after) for before, after in calls.heads)
            opening = "|".join((exactly(marker) + head).removeprefix(SPACE) for head in heads)
            options.append(f"{lark.lazy(text, f'/{opening}/')} {arguments}")
        return f"{either(options)} {self._rest}"

    def _name(self, name: str) -> str:
        own_id = f"(?:{loosely(self._calls.before_id)}{CALL_ID.strip('/')})?" if self._calls.id_after_name else ""
        return exactly(name) + own_id

    def _head(self, name: str) -> str:
        lark, calls = self._lark, self._calls
        if calls.id_after_name:
            own_id = f"({lark.text(calls.before_id)} {CALL_ID})?"
            return f"{lark.loosely(calls.before_name + name)} {own_id} {lark.loosely(calls.after_name)}"
        heads = [before + name + after for before, after in calls.heads]
        if calls.bare and self._layout.constraint:  # Beside a JSON answer, it must be cut into the same lexemes.
            return either(f" {lark.gap} ".join(map(lark.text, JSON_WORD.findall(head))) for head in heads)
        return either(map(lark.loosely, heads))

    def _marker(self, marker: str) -> str:
        lark = self._lark
        return (
            lark.loosely(" " + marker) if self._has_token(marker) else lark.terminal(f"{lark.gap} {lark.text(marker)}")
        )

    def _forms(self, field: str) -> str:
        return either(self._lark.loosely(form) or '""' for form in self._calls.forms(field))

    def _has_token(self, text: str) -> bool:
        return self._lark.markers.mark(text) != text
