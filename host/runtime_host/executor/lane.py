"""One generation inside the executor: its tokens, its state, and what to draw next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runtime_host.spec import LEAST_STAND_IN, Admit, Draw, Drawn, Emit, Finish, Floats, noise_key, noise_stream

from .grammars import Grammar
from .guide import Guide
from .masks import TokenMasker, needs_masker
from .state import State


@dataclass(frozen=True)
class Lease:
    """What a seed pins, if anything."""

    state: State | None
    namespace: str
    last_tick: int

    @property
    def tokens(self) -> Sequence[int]:
        return self.state.tokens[: self.state.position] if self.state else ()


class Lane:
    def __init__(
        self, admit: Admit, state: State, grammar: Grammar | None, vocabulary: int, image_token: int | None = None
    ) -> None:
        self.id = admit.lane
        self.generation = admit.generation
        self.state = state
        self.tokens, state.tokens = list(admit.tokens), list(admit.tokens)
        if image_token is not None:  # Only the state, whose tokens are its keys in the cache, keeps stand-ins.
            self.tokens = [token if token < LEAST_STAND_IN else image_token for token in admit.tokens]
        self.bound: dict[int, Floats] = {}
        """The row of an image's encoding for each stand-in."""
        self.prefill_end = len(self.tokens)
        self.reply_start = len(self.tokens) - admit.generated
        self.end = self.reply_start + self.generation.max_tokens
        """The most tokens that it may come to have."""
        self.finished = False
        self.strategy = admit.strategy
        reply = self.tokens[self.reply_start :]
        self.guide = Guide(grammar, self.generation, reply) if grammar else None
        self.masker = TokenMasker(self.generation, vocabulary, reply) if needs_masker(self.generation) else None
        self.spelling = ""
        """Prompt lookup's copy of the tokens."""
        self._score_from = admit.score_from or self.reply_start
        self._stream = noise_stream(self.generation.sampling_seed, self.generation.choice)
        self._history = np.empty(self.end if self.generation.sampling.penalised else 0, np.int32)
        self._remember(0, self.tokens)
        state.resize(len(self.tokens))

    @property
    def position(self) -> int:
        return self.state.position

    def draw_after(self, drafts: Sequence[int], alternatives: int | None) -> Draw:
        """The draw for the token that follows the known ones and `drafts`."""
        self._remember(len(self.tokens), drafts)
        at, sampling = len(self.tokens) + len(drafts), self.generation.sampling
        key, mask = noise_key(self._stream, at), self.guide.mask_after(drafts) if self.guide else None
        if self.masker:
            mask = self.masker.mask_after(drafts, mask)
        first = max(at - window, 0) if (window := self.generation.penalty_window) else 0
        return Draw(sampling, key, self._history[first:at], max(self.reply_start - first, 0), alternatives, None, mask)

    def forced_after(self, drafts: Sequence[int], most: int) -> list[int]:
        """The tokens that its grammar forces next, as further drafts, up to `most` drafts in all."""
        path, most = list(drafts), min(most, self.end - len(self.tokens) - 1)
        while self.guide and len(path) < most:
            token = self.guide.forced_after(path)
            if token is None or not self.guide.worth_drafting([*path, token]):
                break
            path.append(token)
        return path[len(drafts) :]

    def draws(self, rows: int, drafts: Sequence[int]) -> list[tuple[int, Draw]]:
        """What is wanted of a segment of `rows` known tokens and then `drafts`, by row of the segment."""
        sampling, alternatives = self.generation.sampling, self.generation.alternatives
        first, known = self.position + 1, len(self.tokens)  # Row r gives the logits for position first + r.
        wanted = [
            (at - first, Draw(sampling, 0, self._history[:0], 0, alternatives or 0, self.tokens[at]))
            for at in range(max(first, self._score_from), min(first + rows, self.reply_start))
        ]
        if first + rows > known and known < self.end:
            wanted += ((rows - 1 + n, self.draw_after(drafts[:n], alternatives)) for n in range(len(drafts) + 1))
        return wanted

    def advance(self, rows: int, drafts: Sequence[int], drawn: Sequence[Drawn], emit: Emit) -> None:
        """Take in the results of `draws`. A draft's row counts only if every draft up to it was the token drawn."""
        position = self.position + rows
        drawing = len(drafts) + 1 if position == len(self.tokens) < self.end else 0
        scores = drawn[: len(drawn) - drawing]
        if any(score.token < 0 for score in scores):
            return self.fail(emit)
        emit.scores += scores
        emit.drafted += len(drafts)
        for result, draft in zip(drawn[len(scores) :], (*drafts, None), strict=False):
            if result.token < 0:
                return self.fail(emit)
            self._remember(len(self.tokens), (result.token,))
            position = len(self.tokens)
            self.tokens.append(result.token)
            self.state.tokens.append(result.token)
            emit.tokens.append(result)
            emit.accepted += result.token == draft
            if self.guide:
                self.guide.accept(result.token)
            if self.masker:
                self.masker.accept(result.token)
            if result.token in self.generation.stop_tokens or (self.guide and self.guide.complete):
                emit.finish = Finish.STOP
            if emit.finish or result.token != draft:
                break
        if not emit.finish and len(self.tokens) == self.end and position >= self.prefill_end:
            emit.finish = Finish.LENGTH
        self.finished = emit.finish is not None
        if position >= self.prefill_end:
            self.state.resize(position)
        self.state.settle(position)

    def fail(self, emit: Emit, reason: str | None = None) -> None:
        self.finished = True
        self.state.rewind()  # Nothing more of it is cached.
        emit.finish = Finish.ERROR
        reason = reason or (self.guide.error if self.guide else None)
        emit.error = reason or "The model produced a logit that is not a finite number."

    def _remember(self, at: int, tokens: Sequence[int]) -> None:
        if len(self._history):
            self._history[at : at + len(tokens)] = tokens
