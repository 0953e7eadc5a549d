"""A request's reasoning effort, as the variables that a chat template reads."""

from collections.abc import Callable, Mapping
from typing import Any

LEVELS = "minimal", "low", "medium", "high", "xhigh", "max"
HARMONY_LEVELS = "low", "medium", "high"
"""gpt-oss was trained on these alone, though its template prints whatever word it is given."""

Variables = dict[str, Any]


class Effort:
    """Learns a template's switch and levels from `sample`, which gives "" where the template refuses the variables."""

    def __init__(self, sample: Callable[[Variables], str], harmony: bool) -> None:
        def obeys(switch: str) -> bool:
            return sample({switch: True}) != sample({switch: False})

        # DeepSeek V3.1 and Granite 3 name the switch differently.
        self._switch = "thinking" if not obeys("enable_thinking") and obeys("thinking") else "enable_thinking"
        self._always_thinks = harmony
        self._levels: tuple[str, ...] | None = HARMONY_LEVELS if harmony else None
        """None if the template takes any level."""
        if not sample({self._switch: True, "reasoning_effort": "unheard_of"}):
            self._levels = tuple(each for each in LEVELS if sample({self._switch: True, "reasoning_effort": each}))

    def variables(self, effort: str | None, given: Mapping[str, Any]) -> Variables:
        """`given` are the request's own variables, which win."""
        variables: Variables = {"enable_thinking": effort != "none"} if effort else {}
        if effort == "none":
            effort = LEVELS[0] if self._always_thinks else None
        if effort and (level := self._nearest(effort)):
            variables["reasoning_effort"] = level
        variables |= given
        if "enable_thinking" in variables:
            variables.setdefault(self._switch, variables["enable_thinking"])
        return variables

    def _nearest(self, effort: str) -> str | None:
        """Of two levels that are equally near, the higher. A word that is no level leaves the template's default."""
        if self._levels is None:
            return effort
        if effort not in LEVELS:
            return None
        wanted = LEVELS.index(effort)
        return min(reversed(self._levels), key=lambda level: abs(LEVELS.index(level) - wanted), default=None)
