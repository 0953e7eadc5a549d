"""Draws tokens where the logits are, so that only the tokens are fetched."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from runtime_host.spec import COLDEST, GOLDEN, MIX, NOISE_BITS, Draw, Drawn

LARGEST = float(np.finfo(np.float32).max)


class Drawing:
    """The draws of one step, as arrays that MLX has yet to evaluate."""

    def __init__(self, logits: mx.array, draws: Sequence[Draw]) -> None:
        self._draws = draws
        finite = mx.isfinite(logits).all(axis=1)
        tokens = mx.array([draw.token or 0 for draw in draws])
        alike: dict[tuple[float, int, float, float], list[int]] = {}
        for row, draw in enumerate(draws):
            if draw.token is None:
                way = draw.sampling
                alike.setdefault((way.temperature, way.top_k, way.top_p, way.min_p), []).append(row)
        for settings, rows in alike.items():
            scores = mx.stack([_adjusted(logits[row], draws[row]) for row in rows])
            tokens[mx.array(rows)] = _choose(scores, [draws[row].key for row in rows], *settings)
        self.tokens = mx.where(finite, tokens, -1)
        self.arrays = [self.tokens]
        if counts := [draw.alternatives for draw in draws if draw.alternatives is not None]:
            named = mx.maximum(self.tokens, 0)[:, None]
            if most := max(counts):
                named = mx.concatenate([named, mx.argsort(-logits)[:, :most].astype(mx.int32)], axis=1)
            shifted = logits - logits.max(axis=1, keepdims=True)
            self.arrays += named, mx.take_along_axis(shifted, named, 1) - mx.logsumexp(shifted, 1, keepdims=True)

    def fetch(self) -> list[Drawn]:
        lists: list[Any] = [array.tolist() for array in self.arrays]
        drawn = []
        for draw, token, *report in zip(self._draws, *lists, strict=True):
            if draw.alternatives is None or token < 0:
                drawn.append(Drawn(token))
            else:
                (_, logprob), *likeliest = zip(*report, strict=True)
                drawn.append(Drawn(token, logprob, tuple(likeliest[: draw.alternatives])))
        return drawn


def _single(amount: float) -> float:
    return min(max(amount, -LARGEST), LARGEST)


def _adjusted(scores: mx.array, draw: Draw) -> mx.array:
    """One row of logits after the bias, the penalties and the mask."""
    sampling = draw.sampling
    if sampling.logit_bias:
        tokens, amounts = zip(*sampling.logit_bias, strict=True)
        scores = mx.clip(scores.at[mx.array(tokens)].add(mx.array([*map(_single, amounts)])), -LARGEST, LARGEST)
    if sampling.penalised and len(draw.history):
        seen, where = np.unique(draw.history, return_inverse=True)
        counts = np.bincount(where[draw.reply_start :], minlength=len(seen))
        costs = counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
        index, penalty = mx.array(seen), _single(max(sampling.repetition_penalty, 1 / LARGEST))
        own = scores[index]
        own = mx.where(own > 0, own / penalty, own * penalty) - mx.array(costs.clip(-LARGEST, LARGEST), mx.float32)
        scores[index] = mx.clip(own, -LARGEST, LARGEST)
    if draw.mask is not None:
        allowed = np.unpackbits(draw.mask.view(np.uint8), count=len(scores), bitorder="little")
        scores = mx.where(mx.array(allowed), scores, -mx.inf)
    return scores


def _choose(scores: mx.array, keys: list[int], temperature: float, top_k: int, top_p: float, min_p: float) -> mx.array:
    best = scores.max(axis=1, keepdims=True)
    if temperature >= COLDEST:
        if 0 < top_k < scores.shape[1]:
            scores = mx.where(scores < mx.topk(scores, top_k).min(axis=1, keepdims=True), -mx.inf, scores)
        scores = (scores - best) / _single(temperature)
        if top_p < 1 or min_p:
            odds, floor = mx.exp(scores), mx.array(min_p, mx.float32)
            if top_p < 1:
                falling = mx.sort(odds)[:, ::-1]
                mass = mx.cumsum(falling, axis=1)
                enough = mx.argmax(mass >= top_p * mass[:, -1:], axis=1, keepdims=True)
                floor = mx.maximum(floor, mx.take_along_axis(falling, enough, 1))
            scores = mx.where(odds < floor, -mx.inf, scores)
        scores = scores + _gumbel(keys, scores.shape[1])
    return mx.where(best[:, 0] > -mx.inf, mx.argmax(scores, axis=1).astype(mx.int32), -1)


def _unsigned(numbers: int | list[int]) -> mx.array:
    return mx.array(np.array(numbers, np.uint64))


def _gumbel(keys: list[int], vocabulary: int) -> mx.array:
    z = _unsigned(keys)[:, None] + mx.arange(vocabulary, dtype=mx.uint32).astype(mx.uint64) * _unsigned(GOLDEN)
    for shift, factor in MIX:
        z = (z ^ z >> shift) * _unsigned(factor)
    uniform = ((z >> 64 - NOISE_BITS).astype(mx.float32) + 0.5) / 2**NOISE_BITS
    return -mx.log(-mx.log(uniform))
