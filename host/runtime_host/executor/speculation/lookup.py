"""Prompt lookup: guess that what followed the latest tokens before will follow them again.

The tokens are kept as a string with a character for each, so that searching needs no index and no Python loop.
"""

from collections.abc import Sequence

from .guess import Guess

_ORDERS = (1, 2, 3, 5, 8, 12)
_REACH = 16384
"""How far back to look, so that a step's cost does not grow with the context."""


def spell(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def look_up(text: str) -> Guess | None:
    """From the longest recent match. Its kind says how long that was, and whether earlier matches agree."""
    start, found = max(0, len(text) - _REACH), None
    for order in _ORDERS:
        at = text.rfind(text[-order:], start, -1)
        if at < 0:
            break
        found = order, text[at + order]
    if found is None:
        return None
    order, following = found
    agreeing = text.count(text[-order:] + following, start)
    disputed, repeated = text.count(text[-order:], start, -1) > agreeing, agreeing > 1
    strength = order * (2 if repeated else 1) / (4 if disputed else 1)
    return Guess(ord(following), (order, repeated, disputed), strength / (strength + 2.5))
