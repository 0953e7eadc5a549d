"""Cached prefixes: clones of a session, taken while it read its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

MOST_PROMPTS = 3
"""The clones from one prompt share one copy of the library's state, which is as large as the whole context."""


@dataclass(eq=False)
class Trail:
    tokens: tuple[int, ...]
    namespace: str
    sessions: dict[int, Any] = field(default_factory=dict)
    """By the number of tokens that each has read."""

    def close(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].close()


class Prefixes:
    def __init__(self) -> None:
        self.trails: list[Trail] = []
        """The least recently used first."""

    def match(self, tokens: Sequence[int], namespace: str) -> tuple[int, Trail | None]:
        wanted = tuple(tokens)
        found = (
            (length, trail)
            for trail in self.trails
            if trail.namespace == namespace
            for length in trail.sessions
            if trail.tokens[:length] == wanted[:length]
        )
        return max(found, key=lambda each: each[0], default=(0, None))

    def keep(self, trail: Trail) -> None:
        """Add a trail, or mark one as just used."""
        self.trails = [*(other for other in self.trails if other is not trail), trail]
        if len(self.trails) > MOST_PROMPTS:
            self.trails.pop(0).close()

    def close(self) -> None:
        while self.trails:
            self.trails.pop().close()
