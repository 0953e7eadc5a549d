"""Errands: an Engine's jobs that are not replies, such as an embedding or a window of speech.

A hook such as `embed(errand, ...)` only opens one, under an id that the host chooses, or raises HostError. Ticks do the
work. A result depends on the hook's argument alone, since the host runs an errand again if the worker dies.
"""

from typing import NamedTuple


class Outcome(NamedTuple):
    """An errand has ended, and is no longer open."""

    errand: int
    result: object
    """What its hook promises, or a HostError."""
