"""Holds a Device's `Sample` to the host's own draws."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np

from runtime_host.executor.sampling import draw
from runtime_host.spec import Draw, Drawn, Floats, Sampling

REPEATS = 4
"""Draws of each kind. Each is made so that a Device which ignores its setting will nearly always draw another token."""


def questions(vocabulary: int, rng: np.random.Generator) -> tuple[Floats, list[Draw], list[str]]:
    """Rows of logits, a Draw for each, and what each is about."""
    rows, draws, kinds = [], [], []
    for _ in range(REPEATS):
        logits = rng.standard_normal(vocabulary, np.float32) * 2
        for kind, (row, request) in _kinds(logits, rng).items():
            rows.append(row)
            draws.append(request._replace(key=int(rng.integers(2**64, dtype=np.uint64))))
            kinds.append(kind)
    return np.stack(rows), draws, kinds


def plain_draws(count: int) -> list[Draw]:
    """For logits that are not known beforehand."""
    settings = cycle([Sampling(temperature=0), Sampling()])
    return [Draw(next(settings), key, np.zeros(0, np.int32), 0, alternatives=2) for key in range(count)]


def disagreement(logits: Floats, request: Draw, got: Drawn) -> float:
    """The largest error in a logprob, for the size of the logits. It is infinite if any token differs."""
    expected = draw(logits, request)
    tokens, logprobs = zip(*map(_flattened, (expected, got)), strict=True)
    if tokens[0] != tokens[1] or len(logprobs[0]) != len(logprobs[1]):
        return np.inf
    errors = np.nan_to_num(abs(np.subtract(*logprobs)), nan=np.inf)
    return float(errors.max() / max(1, abs(logits).max())) if len(errors) else 0


def _flattened(drawn: Drawn) -> tuple[list[int], list[float]]:
    if drawn.token < 0:
        return [drawn.token], []
    pairs = [(drawn.token, drawn.logprob), *drawn.alternatives]
    return [token for token, _ in pairs], [logprob for _, logprob in pairs if logprob is not None]


def _kinds(logits: Floats, rng: np.random.Generator) -> Mapping[str, tuple[Floats, Draw]]:
    ranked = np.argsort(-logits).astype(np.int32)
    best, worst, none = ranked[: min(8, len(ranked) // 2)], int(ranked[-1]), ranked[:0]
    tied, broken, last = logits.copy(), logits.copy(), logits.copy()
    tied[ranked[-3:]], broken[worst], last[-1] = logits.max() + 1, np.nan, logits.max() + 1
    allowed = rng.random(-(-len(logits) // 32) * 32) < 0.1
    allowed[best], allowed[worst] = False, True
    mask = np.packbits(allowed, bitorder="little").view(np.int32)
    greedy = Draw(Sampling(temperature=0), 0, none, 0)

    def sampled(**settings: float) -> tuple[Floats, Draw]:
        return logits, greedy._replace(sampling=Sampling(**settings))  # type: ignore[arg-type]

    def penalised(**settings: float) -> tuple[Floats, Draw]:
        """The likeliest tokens are in the prompt, and the very likeliest in the reply too."""
        history = np.concatenate([best, best[:2], best[:1]])
        return logits, sampled(temperature=0, **settings)[1]._replace(history=history, reply_start=len(best))

    return {
        "a greedy draw": (last, greedy),
        "a tie": (tied, greedy),
        "temperature 1": sampled(),
        "a low temperature": sampled(temperature=0.4),
        "a high temperature": sampled(temperature=3),
        "top_k": sampled(temperature=3, top_k=3),
        "top_p": sampled(temperature=3, top_p=0.1),
        "min_p": sampled(temperature=3, min_p=0.6),
        "logit_bias": (logits, greedy._replace(sampling=Sampling(((worst, 50.0),), temperature=0))),
        "repetition_penalty": penalised(repetition_penalty=4),
        "frequency_penalty": penalised(frequency_penalty=5),
        "presence_penalty": penalised(presence_penalty=5),
        "a mask": (logits, greedy._replace(mask=mask, alternatives=2)),
        "a mask with top_k": (logits, sampled(top_k=5)[1]._replace(mask=mask)),
        "a mask that allows nothing": (logits, greedy._replace(mask=np.zeros_like(mask))),
        "logprobs": (logits, sampled(temperature=0.7)[1]._replace(alternatives=5)),
        "a given token": (logits, greedy._replace(token=worst, alternatives=0)),
        "a NaN among the logits": (broken, greedy),
    }
