"""Strategies: ways of drafting tokens, and what an Engine certifies about each."""

from enum import IntEnum
from typing import NamedTuple

from .artifact import Artifact


class Strategy(NamedTuple):
    name: str
    """The executor has "prompt_lookup", "self_draft" and "draft_model". "auto" leaves the choice to the Engine."""
    artifact: Artifact | None = None
    """The draft model."""


class Exactness(IntEnum):
    APPROXIMATE = 0
    DISTRIBUTION_EXACT = 1
    """Tokens are drawn with the same odds as without the strategy."""
    SEED_PATH_INVARIANT = 2
    """The very same tokens and logprobs come out."""


class Certificate(NamedTuple):
    """It holds for every Generation."""

    slot: int
    """What an Admit names to use the strategy."""
    name: str
    exactness: Exactness
