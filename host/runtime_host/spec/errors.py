"""The errors that cross the contract. Each message is one line, fit to show to a user."""

from enum import StrEnum


class HostError(Exception):
    """A failure whose message names the cause, so that it needs no traceback."""


class LoadError(HostError):
    """A model, backend or option that cannot be loaded."""


class Unsupported(HostError):
    """An optional operation that this Engine lacks."""


class Declined(HostError):
    """A hook that raises it has changed nothing."""

    def __init__(self, cause: StrEnum, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[1])


class Refusal(StrEnum):
    """Why an Engine refused a plan."""

    BOUNDS = "bounds"
    UNKNOWN_LANE = "unknown_lane"
    DUPLICATE_LANE = "duplicate_lane"
    ILLEGAL_COMBINATION = "illegal_combination"
    BUDGET = "budget"
    STALE_SEED = "stale_seed"
    NEEDS_REPLAN = "needs_replan"


class PlanRefused(Declined):
    """The plan was invalid. Its cause is a Refusal."""
