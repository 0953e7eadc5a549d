"""What one request's reply may hold, for its grammar and its parser alike."""

from dataclasses import dataclass, field
from functools import cached_property

from ..constraints import Constraint
from ..keywords import Schema
from ..request import Tool
from .catalogue import Calls, Thinking
from .markers import Markers


@dataclass(frozen=True, eq=False)
class Layout:
    markers: Markers
    thinking: Thinking | None = None
    """None if the model cannot think, or its prompt has already closed the thought."""
    in_thought: bool = False
    """The prompt has opened the thought."""
    resumed: bool = False
    """The prompt ends with the client's own start of that thought."""
    calls: Calls | None = None
    """None if the request has no tools."""
    tools: list[Tool] = field(default_factory=list)
    """Those that may be called."""
    must_call: bool = False
    many_calls: bool = True
    constraint: Constraint | None = None
    schemas: dict[str, Schema] = field(default_factory=dict)
    """The `arguments_schema` of each of `tools`, by name."""
    channels: bool = False
    """The reply is in Harmony's format. With no `thinking`, the prompt has already opened the final channel."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def _text(self) -> str:
        """Layouts are compared as text, since Python takes a schema's 1 and true for equal."""
        return repr(self)

    @property
    def calls_only_lead(self) -> bool:
        """Whether calls come in place of an answer, where otherwise they may follow text."""
        return bool(self.constraint or (self.calls and self.calls.bare))

    @property
    def markers_of_calls(self) -> list[str]:
        """The format's marker, then the others that a model may write. Those could also begin a constrained answer."""
        return self.calls.forms("marker")[: 1 if self.constraint else None] if self.calls else []
