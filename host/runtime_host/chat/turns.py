"""Fit a conversation to the roles, and the order of roles, that a chat template accepts."""

import re
from collections.abc import Callable
from typing import Any

Turn = dict[str, Any]
"""A message as a template is given it."""

PROBE = "Mind the gap"
PLACEHOLDER = "..."
"""The text of a turn that a template needs and the conversation lacks. Some templates refuse an empty one."""


def joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def with_user_first(turns: list[Turn]) -> list[Turn]:
    """The same turns, with a user's straight after the system message."""
    start = int(bool(turns) and turns[0]["role"] == "system")
    if turns[start:] and turns[start]["role"] == "user":
        return turns
    return [*turns[:start], {"role": "user", "content": PLACEHOLDER}, *turns[start:]]


class TurnOrder:
    """Learns what a template accepts from `sample`, which gives "" where the template refuses the turns.

    A conversation is changed only in ways that its template needs, so that the usual one renders as in transformers.
    """

    def __init__(self, sample: Callable[[list[Turn]], str]) -> None:
        self._sample = sample
        self._leading_system = self._shows("system", "user")
        self._later_system = self._shows(*["system"] * self._leading_system, "user", "assistant", "system", "user")
        self._leading_assistant = self._shows("assistant", "user")
        self._needs_user = self._leading_system and not self._shows("system")
        self._repeats = {
            "user": self._shows("user", "user"),
            "assistant": self._shows("user", "assistant", "assistant", "user"),
        }
        self._empty = {role: "" if self._takes_empty(role) else PLACEHOLDER for role in ("user", "assistant")}

    def empty_answer(self) -> Turn:
        return {"role": "assistant", "content": self._empty["assistant"]}

    def fit(self, turns: list[Turn], new_turn: bool) -> list[Turn]:
        """If `new_turn`, the assistant is to begin a turn after these."""
        fitted = [*map(_merged, self._runs(turns))]
        for turn in fitted:
            if not turn["content"] and "tool_calls" not in turn:
                turn["content"] = self._empty.get(turn["role"], "")
        roles = [turn["role"] for turn in fitted if turn["role"] != "system"]
        starts_wrongly = roles[:1] == ["assistant"] and not self._leading_assistant
        if starts_wrongly or not fitted or (self._needs_user and "user" not in roles):
            fitted = with_user_first(fitted)
        if new_turn and fitted[-1]["role"] == "assistant" and not self._repeats["assistant"]:
            fitted.append({"role": "user", "content": PLACEHOLDER})
        return fitted

    def _runs(self, turns: list[Turn]) -> list[list[Turn]]:
        """Groups the turns that must become one. A system message that the template does not take becomes a user's."""
        runs: list[list[Turn]] = []
        after_recast = False
        for turn in turns:
            recast = turn["role"] == "system" and not (self._later_system if runs else self._leading_system)
            role, last = "user" if recast else turn["role"], runs[-1][-1] if runs else {}
            joins = (role == "user" and (recast or after_recast)) or not self._repeats.get(role, True)
            if not (joins and last.get("role") == role and "tool_calls" not in last):
                runs.append([])
            runs[-1].append(turn | {"role": role})
            after_recast = recast
        return runs

    def _shows(self, *roles: str) -> bool:
        """Whether the template takes these turns. Some refuse such an order, and some drop or move a turn."""
        turns = [{"role": role, "content": f"{PROBE} {index}"} for index, role in enumerate(roles)]
        return bool(re.search(".*".join(turn["content"] for turn in turns), self._sample(turns), re.DOTALL))

    def _takes_empty(self, role: str) -> bool:
        roles = "user", "assistant", "user"
        return bool(self._sample([{"role": each, "content": "" if each == role else PROBE} for each in roles]))


def _merged(run: list[Turn]) -> Turn:
    """Only the last turn of a run has calls."""
    merged = run[-1] | run[0] | {"content": joined(*(turn["content"] for turn in run))}
    if reasoning := joined(*(turn.get("reasoning_content") for turn in run)):
        merged["reasoning_content"] = reasoning
    return merged
