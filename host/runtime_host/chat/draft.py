"""What has been written of one reply and not yet read."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from .events import CallPiece, Choice


@dataclass(slots=True)
class _Run:
    """Pieces that came in the order of a Choice's fields."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[tuple[CallPiece, list[str]]] = field(default_factory=list)


class Draft:
    """Pieces are joined only when they are taken, so a long reply is never copied again and again."""

    def __init__(self, index: int) -> None:
        self._index, self._calls = index, 0
        self._runs: list[_Run] = []
        self._taken: list[_Run] = []

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add_reasoning(self, text: str) -> None:
        """Reasoning only ever opens a reply."""
        self._run().reasoning.append(text)

    def add_text(self, text: str) -> None:
        if not self._runs or self._runs[-1].calls:
            self._runs.append(_Run())
        self._runs[-1].text.append(text)

    def add_call(self, name: str) -> None:
        self._run().calls.append((CallPiece(self._calls, f"call_{secrets.token_hex(12)}", name), []))
        self._calls += 1

    def add_arguments(self, text: str) -> None:
        calls = self._run().calls
        if not calls:
            calls.append((CallPiece(self._calls - 1), []))
        calls[-1][1].append(text)

    def take(self, merged: bool = False) -> list[Choice]:
        """At least one Choice, and only one if `merged`."""
        runs, self._runs = self._runs, []
        self._taken += runs
        return [self._join(runs)] if merged or len(runs) < 2 else [self._join([run]) for run in runs]

    def whole(self) -> Choice:
        """All that has been written, taken or not. A call may be in several pieces."""
        return self._join([*self._taken, *self._runs])

    def _run(self) -> _Run:
        if not self._runs:
            self._runs.append(_Run())
        return self._runs[-1]

    def _join(self, runs: Iterable[_Run]) -> Choice:
        choice = Choice(self._index)
        for run in runs:
            choice.reasoning += "".join(run.reasoning)
            choice.text += "".join(run.text)
            for call, pieces in run.calls:
                call.arguments = "".join(pieces)
                choice.calls.append(call)
        return choice
