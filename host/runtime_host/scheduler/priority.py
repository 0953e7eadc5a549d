"""The one rule for who goes first, in the scheduler and in the admission service. Times are in milliseconds."""

import time

LEVELS = {"background": -100, "normal": 0, "interactive": 100}
MOST_PRIORITY = 1000
POINT_MS = 1000
"""Waiting this long is worth one point, without limit, so nobody starves."""
AGED_SHARE = 4
"""Aging decides a quarter of an Engine's work, and priority alone the rest, or a long backlog would pass everyone."""


def rank(priority: float, since: int, now: int) -> tuple[float, int]:
    """A key that sorts the most urgent first: by priority with aging, and then by who began to wait first."""
    return -(priority + (now - since) // POINT_MS), since


def milliseconds() -> int:
    return time.monotonic_ns() // 1_000_000
