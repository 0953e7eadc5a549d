"""Lossless speculation: guess the next tokens, run them as extra rows, and keep those that are drawn anyway.

A draw depends only on the logits and the position, so guesses change how many steps a reply takes and nothing else.
That is why the choices made here may depend on the clock.
"""

from .drafter import Drafter
from .speculator import MOST_DRAFTS, Speculator

__all__ = ["MOST_DRAFTS", "Drafter", "Speculator"]
