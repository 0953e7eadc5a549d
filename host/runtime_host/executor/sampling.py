"""Draws on the host, for Devices that have no `Sample`. It is also the standard that theirs are held to."""

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import COLDEST, GOLDEN, MIX, NOISE_BITS, Draw, Drawn, Floats, Sampling

Scores = NDArray[np.float64]
LARGEST = float(np.finfo(np.float32).max)


def draw(logits: Floats, request: Draw) -> Drawn:
    if not np.isfinite(logits).all():
        return Drawn(-1)
    scores = logits.astype(np.float64)
    token = _choose(adjusted(scores, request), request) if request.token is None else request.token
    if request.alternatives is None or token < 0:
        return Drawn(token)
    logprobs = scores - scores.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    likeliest = _largest(scores, request.alternatives)[: request.alternatives]
    return Drawn(token, float(logprobs[token]), tuple((int(other), float(logprobs[other])) for other in likeliest))


def adjusted(logits: Scores, request: Draw) -> Scores:
    """The logits after the mask, the bias and the penalties."""
    sampling, scores = request.sampling, logits.copy()
    for token, amount in sampling.logit_bias:
        scores[token] += amount
    if sampling.penalised:
        seen, penalty = np.unique(request.history), sampling.repetition_penalty
        with np.errstate(over="ignore"):
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        replied, counts = np.unique(request.history[request.reply_start :], return_counts=True)
        scores[replied] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    scores = scores.clip(-LARGEST, LARGEST)
    if request.mask is not None:
        scores[np.unpackbits(request.mask.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def kept(scores: Scores, sampling: Sampling) -> NDArray[np.intp]:
    """The tokens that pass top-k, top-p and min-p, given scores that are already divided by the temperature."""
    tokens = _largest(scores, sampling.top_k) if sampling.top_k else np.arange(len(scores))
    odds = np.exp(scores[tokens] - scores.max())
    floor = sampling.min_p
    if sampling.top_p < 1:
        falling = np.sort(odds)[::-1]
        mass = falling.cumsum()
        floor = max(floor, falling[mass.searchsorted(sampling.top_p * mass[-1])])
    return np.sort(tokens[odds >= floor])


def gumbel(key: int, tokens: NDArray[np.intp]) -> Scores:
    z = np.uint64(key) + tokens.astype(np.uint64) * np.uint64(GOLDEN)
    for shift, factor in MIX:
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    uniform = ((z >> np.uint64(64 - NOISE_BITS)).astype(np.float64) + 0.5) / (1 << NOISE_BITS)
    return -np.log(-np.log(uniform))


def _choose(scores: Scores, request: Draw) -> int:
    if scores.max() == -np.inf:
        return -1
    if request.sampling.temperature < COLDEST:
        return int(scores.argmax())
    scores = scores / request.sampling.temperature
    tokens = kept(scores, request.sampling)
    return int(tokens[(scores[tokens] + gumbel(request.key, tokens)).argmax()])


def _largest(scores: Scores, count: int) -> NDArray[np.intp]:
    """The `count` best tokens and their equals: the best first, and of equals the lowest id."""
    rank = min(max(count, 1), len(scores))
    tokens = np.flatnonzero(scores >= np.partition(scores, -rank)[-rank])
    return tokens[np.argsort(-scores[tokens], kind="stable")]
