"""Puts Draws to the sampling kernel, and reads its answers."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import COLDEST, Batch, Drawn, Sampling

from .feed import Feed
from .kernels.rows import Rows
from .kernels.sampler import ANSWER_CELLS, LARGEST, Question, Settings
from .memory import Arena, address


class Draws:
    def __init__(self, feed: Feed, arena: Arena, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._tokens = arena.array(feed.most_picks * ANSWER_CELLS, np.int32).reshape(-1, ANSWER_CELLS)
        self._logprobs = self._tokens.view(np.float32)
        self._in_use: list[object] = []
        self.answers = Rows(address(self._tokens), ANSWER_CELLS * 4)
        self.questions = feed.table("draws", len(Question._fields), self._ask)

    def _ask(self, batch: Batch) -> list[int]:
        words: list[int] = []
        self._in_use.clear()
        for sampling, key, history, reply_start, alternatives, token, mask in batch.draws:
            settings, where = _settings(sampling, self._vocabulary)
            self._in_use.append(settings)
            words += where, key - (key >> 63 << 64), address(history) if len(history) else 0, len(history), reply_start
            words += -1 if alternatives is None else min(alternatives, self._vocabulary), -1 if token is None else token
            words.append(0 if mask is None else address(mask))
        return words

    def read(self, batch: Batch) -> list[Drawn]:
        drawn = []
        for row, (draw, token) in enumerate(
            zip(batch.draws, self._tokens[: len(batch.draws), 0].tolist(), strict=True)
        ):
            if draw.alternatives is None or token < 0:
                drawn.append(Drawn(token))
            else:
                end = 2 + 2 * min(draw.alternatives, self._vocabulary)
                tokens, (logprob, *logprobs) = (
                    self._tokens[row, 2:end:2].tolist(),
                    self._logprobs[row, 1:end:2].tolist(),
                )
                drawn.append(Drawn(token, logprob, tuple(zip(tokens, logprobs, strict=True))))
        return drawn


@lru_cache(maxsize=512)
def _settings(s: Sampling, vocabulary: int) -> tuple[NDArray[np.int64], int]:
    def bits(number: float) -> int:
        return int(np.float32(min(max(number, -LARGEST), LARGEST)).view(np.int32))

    temperature = s.temperature if s.temperature >= COLDEST else 0.0
    reals = (
        temperature,
        s.top_p,
        s.min_p,
        max(s.repetition_penalty, 1 / LARGEST),
        s.frequency_penalty,
        s.presence_penalty,
    )
    head = Settings._make((*map(bits, reals), s.top_k if s.top_k < vocabulary else 0, len(s.logit_bias)))
    words = np.array([*head, *(word for token, amount in s.logit_bias for word in (token, bits(amount)))], np.int64)
    return words, address(words)
