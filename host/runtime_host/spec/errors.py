"""The errors that cross the contract. Each message is one line, fit to show to a user."""

from enum import StrEnum


class HostError(Exception):
    """A failure whose message names the cause, so that it needs no traceback."""


class LoadError(HostError):
    """A model, backend or option that cannot be loaded."""


class Unsupported(HostError):
    """An optional operation that this Engine lacks."""


class Refusal(StrEnum):
    """Why an Engine refused a plan."""

    BOUNDS = "bounds"
    UNKNOWN_LANE = "unknown_lane"
    DUPLICATE_LANE = "duplicate_lane"
    ILLEGAL_COMBINATION = "illegal_combination"
    BUDGET = "budget"
    STALE_SEED = "stale_seed"
    NEEDS_REPLAN = "needs_replan"


class PlanRefused(HostError):
    """The plan was invalid, and nothing has changed."""

    def __init__(self, refusal: Refusal, message: str) -> None:
        super().__init__(refusal, message)
        self.refusal = refusal

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)
