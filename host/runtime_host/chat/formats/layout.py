"""What one request's reply may hold, for its grammar and its parser alike."""

from dataclasses import dataclass, field

from ..constraints import Constraint
from ..request import Tool
from .catalogue import Calls, Thinking
from .markers import Markers


@dataclass(frozen=True)
class Layout:
    markers: Markers
    thinking: Thinking | None = None
    """None if the model cannot think, or its prompt has already closed the thought."""
    in_thought: bool = False
    """The prompt has opened the thought."""
    calls: Calls | None = None
    """None if the request has no tools."""
    tools: list[Tool] = field(default_factory=list)
    """Those that may be called."""
    must_call: bool = False
    many_calls: bool = True
    constraint: Constraint | None = None

    @property
    def calls_only_lead(self) -> bool:
        """Whether calls come in place of an answer, where otherwise they may follow text."""
        return bool(self.constraint or (self.calls and self.calls.bare))
