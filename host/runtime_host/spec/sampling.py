"""How a token is drawn from a row of logits."""

from dataclasses import dataclass
from typing import NamedTuple

from .weights import Ints

MOST_ALTERNATIVES = 20
GOLDEN = 0x9E3779B97F4A7C15
MIX = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""SplitMix64's finaliser: for each (shift, factor), `z = (z ^ z >> shift) * factor` modulo 2**64."""
NOISE_BITS = 23
COLDEST = 1e-6
"""Temperatures below this are greedy."""


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of the fields, each to what the one before left."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    """(token, amount) pairs, with no token twice."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply."""
    frequency_penalty: float = 0.0
    """Subtracted once for each time that a token is in the reply."""
    presence_penalty: float = 0.0
    """Subtracted if a token is in the reply."""
    temperature: float = 1.0
    """Zero takes the largest logit, and of equals the lowest id."""
    top_k: int = 0
    """Keeps the k largest, and their equals. Zero keeps all."""
    top_p: float = 1.0
    """Keeps the fewest largest whose share of what is left reaches this, and their equals."""
    min_p: float = 0.0
    """Keeps the tokens that are at least this fraction as likely as the likeliest."""

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


def mix(z: int) -> int:
    z &= 2**64 - 1
    for shift, factor in MIX:
        z = (z ^ z >> shift) * factor & 2**64 - 1
    return z


def noise_stream(sampling_seed: int, choice: int) -> int:
    """One reply's source of noise."""
    return mix(mix(sampling_seed + GOLDEN) + choice * GOLDEN)


def noise_key(stream: int, position: int) -> int:
    """The key for drawing the token at `position`."""
    return mix(stream + position * GOLDEN)


class Draw(NamedTuple):
    """What to do with one row of logits.

    The token drawn is the one kept by `sampling` with the largest `logit / temperature - log(-log(u))`, where `u` is
    the top NOISE_BITS bits of `mix(key + token * GOLDEN)`, plus a half, over `2**NOISE_BITS`. The noise depends on
    nothing else, so a draw is the same in any batch, and can be made again.
    """

    sampling: Sampling
    key: int
    history: Ints
    """The tokens before this one, within any `Generation.penalty_window`. It is empty unless `sampling.penalised`."""
    reply_start: int
    """Where the reply begins in `history`."""
    alternatives: int | None = None
    """If not None, report the token's logprob and this many of the likeliest tokens."""
    token: int | None = None
    """If not None, draw nothing, and report on this token."""
    mask: Ints | None = None
    """If not None, only token `t` with bit `t % 32` of word `t // 32` set may be drawn. It comes before `sampling`."""


class Drawn(NamedTuple):
    """Logprobs are the model's own: the log-softmax of the logits before the mask and all of `Sampling`."""

    token: int
    """-1 if the row holds a NaN or an infinity, or the mask allows nothing."""
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    """(token, logprob) pairs, the likeliest first, and of equals the lowest id."""
