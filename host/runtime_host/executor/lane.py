"""One generation inside the executor: its tokens, its pages, and what to draw next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runtime_host.spec import PAGE_TOKENS, Admit, Draw, Drawn, Emit, Extent, Finish, Segment, noise_key, noise_stream

from .grammars import Grammar
from .guide import Guide
from .pages import Page, PagePool, pages_for


@dataclass(frozen=True)
class Lease:
    """What a seed pins. A last page that is not full is a private copy, so the lane can write to it."""

    tokens: tuple[int, ...]
    namespace: str
    pages: Sequence[Page]
    last_tick: int


class Lane:
    def __init__(self, admit: Admit, lease: Lease | None, pool: PagePool, grammar: Grammar | None) -> None:
        self.id = admit.lane
        self.generation = admit.generation
        self.tokens = list(admit.tokens)
        self.position = len(lease.tokens) if lease else 0
        """How many tokens have state."""
        self.prefill_end = len(self.tokens)
        self.reply_start = len(self.tokens) - admit.generated
        self.end = self.reply_start + self.generation.max_tokens
        """The most tokens that it may come to have."""
        self.finished = False
        self.strategy = admit.strategy
        self.guide = Guide(grammar, self.generation, self.tokens[self.reply_start :]) if grammar else None
        self.spelling = ""
        """Prompt lookup's copy of the tokens."""
        self.pages = list(lease.pages) if lease else []
        self.table = [page.id for page in self.pages]
        self._pool = pool
        self._published = self.position // PAGE_TOKENS
        self._score_from = admit.score_from or self.reply_start
        self._stream = noise_stream(self.generation.sampling_seed, self.generation.choice)
        self._history = np.empty(self.end if self.generation.sampling.penalised else 0, np.int32)
        self._remember(0, self.tokens)
        self.resize(len(self.tokens))

    def resize(self, tokens: int) -> None:
        """Hold just the pages for this many tokens."""
        count = pages_for(tokens)
        while len(self.pages) < count:
            self.pages.append(self._pool.take())
            self.table.append(self.pages[-1].id)
        if len(self.pages) > count:
            self._pool.release(self.pages[count:])
            del self.pages[count:], self.table[count:]

    def segment(self, spaces: Sequence[str], start: int, rows: int) -> Segment:
        """Some of its rows, for which it takes pages if need be."""
        if start + rows > len(self.pages) * PAGE_TOKENS:
            self.resize(start + rows)
        return Segment(start, rows, dict.fromkeys(spaces, Extent(self.table, start + rows)))

    def draw_after(self, drafts: Sequence[int], alternatives: int | None) -> Draw:
        """The draw for the token that follows the known ones and `drafts`."""
        self._remember(len(self.tokens), drafts)
        at, sampling = len(self.tokens) + len(drafts), self.generation.sampling
        key, mask = noise_key(self._stream, at), self.guide.mask_after(drafts) if self.guide else None
        return Draw(sampling, key, self._history[:at], self.reply_start, alternatives, None, mask)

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
        self.position += rows
        drawing = len(drafts) + 1 if self.position == len(self.tokens) < self.end else 0
        scores = drawn[: len(drawn) - drawing]
        if any(score.token < 0 for score in scores):
            return self._fail(emit)
        emit.scores += scores
        for result, draft in zip(drawn[len(scores) :], (*drafts, None), strict=False):
            if result.token < 0:
                return self._fail(emit)
            self._remember(len(self.tokens), (result.token,))
            self.position = len(self.tokens)
            self.tokens.append(result.token)
            emit.tokens.append(result)
            if self.guide:
                self.guide.accept(result.token)
            if result.token in self.generation.stop_tokens or (self.guide and self.guide.complete):
                emit.finish = Finish.STOP
            if emit.finish or result.token != draft:
                break
        if not emit.finish and len(self.tokens) == self.end and self.position >= self.prefill_end:
            emit.finish = Finish.LENGTH
        self.finished = emit.finish is not None
        if self.position >= self.prefill_end:
            self.resize(self.position)
        while self._published < self.position // PAGE_TOKENS:
            self._publish()

    def close(self, publish: bool) -> None:
        self.resize(self.position)
        if publish and self._published < len(self.pages):
            self._publish()
        self._pool.release(self.pages)

    def _fail(self, emit: Emit) -> None:
        self.finished, self.position = True, self._published * PAGE_TOKENS  # Nothing more of it is cached.
        emit.finish = Finish.ERROR
        emit.error = (self.guide and self.guide.error) or "The model produced a logit that is not a finite number."

    def _publish(self) -> None:
        index, start = self._published, self._published * PAGE_TOKENS
        tokens = self.tokens[start : min(start + PAGE_TOKENS, self.position)]
        parent = self.pages[index - 1] if index else None
        self.pages[index] = self._pool.publish(self.pages[index], parent, tokens, self.generation.namespace)
        self.table[index] = self.pages[index].id
        self._published += 1

    def _remember(self, at: int, tokens: Sequence[int]) -> None:
        if len(self._history):
            self._history[at : at + len(tokens)] = tokens
