"""Draws a token from a row of logits, with no sort: each cut is a threshold, found by bisection on a short list."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from runtime_host.spec import BLOCK, GOLDEN, MIX, MOST_ALTERNATIVES, NOISE_BITS

from ..forms import blocks_for
from ..jit.code import WORD, Code, Word
from ..jit.maths import exp, log
from ..jit.values import F32, I32, I64, Number, Value
from .rows import operands

ANSWER_CELLS = 2 + 2 * MOST_ALTERNATIVES
"""An answer is pairs of an int32 token and a float32 logprob: the one drawn, then the alternatives."""
LARGEST = 1e30
"""Settings and edited logits are held within this, so that no arithmetic on them overflows."""
_MAXIMA = 32 * BLOCK
"""The row is folded into this many maxima. Their k-th largest is a close floor for the row's."""
_NOISE_RANGE = 20.0
"""More than the largest noise less the smallest. A token further than this below the likeliest cannot win."""


class Settings(NamedTuple):
    """The first six are the bits of a float32. After it come `biases` pairs of a token and the bits of its bias."""

    temperature: Word
    top_p: Word
    min_p: Word
    repetition_penalty: Word
    frequency_penalty: Word
    presence_penalty: Word
    top_k: Word
    biases: Word


class Question(NamedTuple):
    """A Draw. `alternatives` and `token` are -1 for None, and `mask` is 0."""

    settings: Word
    key: Word
    history: Word
    length: Word
    reply_start: Word
    alternatives: Word
    token: Word
    mask: Word


@dataclass(frozen=True)
class Sampler:
    """A row kernel on (answer, logits, question)."""

    vocabulary: int

    def scratch_bytes(self) -> int:
        return 4 * (_MAXIMA + 5 * (blocks_for(self.vocabulary) + 1) * BLOCK)

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value) -> None:
        answer, logits, asked = operands(k, arguments, task, 3)
        question, row = k.record(Question, asked), _Row(k, self.vocabulary, logits, scratch)
        token, finite = k.variable(-1), row.survey()
        with k.when(finite):
            largest, norm = row.largest.get(), k.variable(0.0)
            with k.when(question.alternatives >= 0):
                norm.set(log(k, row.mass(k.number(1.0))))
                row.list_likeliest(question.alternatives, answer + 8, lambda logit: logit - largest - norm)
            token.set(question.token)
            with k.when(token < 0):
                settings = k.record(Settings, question.settings)
                with k.when((settings.biases > 0) | (question.length > 0) | question.mask.differs(0)):
                    row.edit(settings, question)
                with k.when(row.largest > -math.inf):
                    token.set(row.draw(settings, question.key))
            k.store(k.load(F32, logits + token.at_least(0) * 4) - largest - norm, answer + 4)
        k.store(token.to(I32), answer)


def _real(word: Value) -> Value:
    return word.to(I32).view(F32)


class _Row:
    """The steps of a draw. The *shortlist* is the logits above some floor, with their ids and weights."""

    def __init__(self, k: Code, size: int, logits: Value, scratch: Value) -> None:
        self.k, self.size, self.logits = k, size, k.variable(logits)
        self.largest, self.listed, self.maxima = k.variable(0.0), k.variable(0), scratch
        part = (blocks_for(size) + 1) * BLOCK * 4
        self.values, self.ids, self.weights, self.copy, self.counts = (
            scratch + _MAXIMA * 4 + n * part for n in range(5)
        )

    def _load(self, column: Value, lanes: int) -> Value:
        return self.k.load(F32, self.logits + column * 4, lanes).pad(BLOCK, -math.inf)

    def survey(self) -> Value:
        """Find the maxima. Returns whether every logit is finite."""
        k = self.k
        nans, largest = k.variable(0.0, BLOCK), k.variable(-math.inf, BLOCK)
        for at in k.range(0, _MAXIMA * 4, BLOCK * 4):
            k.store(largest, self.maxima + at)
        for column, lanes in k.blocks(self.size):
            values, slot = self._load(column, lanes), self.maxima + (column & (_MAXIMA - 1)) * 4
            k.store(k.load(F32, slot, BLOCK).at_least(values), slot)
            largest.set(largest.at_least(values))
            nans.set(nans + (values - values).shuffle(range(lanes)).pad(BLOCK))
        self.largest.set(largest.max())
        return nans.sum().equals(0.0)

    def mass(self, temperature: Value) -> Value:
        total, coldness = self.k.variable(0.0, BLOCK), 1.0 / temperature
        for column, lanes in self.k.blocks(self.size):
            total.set(total + exp(self.k, (self._load(column, lanes) - self.largest) * coldness))
        return total.sum()

    def edit(self, settings: Settings, question: Question) -> None:
        """Apply the mask, the bias and the penalties, to a copy. What the mask forbids stays at minus infinity."""
        k = self.k
        bits = k.number(1, BLOCK, I32) << k.counting(BLOCK)
        for block in k.range(0, blocks_for(self.size)):  # A block is one word of the mask.
            allowed, at = k.variable(k.number(-1, element=I32)), block * (BLOCK * 4)
            with k.when(question.mask.differs(0)):
                allowed.set(k.load(I32, question.mask + block * 4))
            k.store((bits & allowed).differs(0).where(k.load(F32, self.logits + at, BLOCK), -math.inf), self.copy + at)
        self.logits.set(self.copy)
        for index in k.range(0, settings.biases):
            pair = question.settings + (len(Settings._fields) + index * 2) * WORD
            at = self.copy + k.load(I64, pair) * 4
            k.store(k.load(F32, at) + _real(k.load(I64, pair + WORD)), at)

        def offset(index: Value) -> Value:
            return k.load(I32, question.history + index * 4).to(I64) * 4

        for index in k.range(0, question.length):
            k.store(k.number(0, element=I32), self.counts + offset(index))
        for index in k.range(question.reply_start, question.length):
            k.store(k.load(I32, self.counts + offset(index)) + 1, self.counts + offset(index))
        for index in k.range(0, question.length):
            at = offset(index)
            count = k.load(I32, self.counts + at)
            with k.when((count >= 0) & (k.load(F32, self.copy + at) > -math.inf)):
                logit, penalty = k.load(F32, self.copy + at), _real(settings.repetition_penalty)
                logit = (logit > 0.0).where(logit / penalty, logit * penalty).at_most(LARGEST).at_least(-LARGEST)
                logit -= count.to(F32) * _real(settings.frequency_penalty)
                logit -= (count > 0).where(_real(settings.presence_penalty), 0.0)
                k.store(logit.at_most(LARGEST).at_least(-LARGEST), self.copy + at)
                k.store(count.like(-1), self.counts + at)
        self.survey()

    def list_likeliest(self, count: Value, out: Value, logprob: Callable[[Value], Value]) -> None:
        k = self.k
        with k.when(count > 0):
            self._shortlist(self._floor(count))
            for rank in k.range(0, count):
                best = k.variable(0)
                for at in k.range(4, self.listed * 4, 4):
                    best.set((k.load(F32, self.values + at) > k.load(F32, self.values + best)).where(at, best))
                k.store(k.load(I32, self.ids + best), out + rank * 8)
                k.store(logprob(k.load(F32, self.values + best)), out + rank * 8 + 4)
                k.store(k.number(-math.inf), self.values + best)

    def draw(self, settings: Settings, key: Value) -> Value:
        k, temperature = self.k, _real(settings.temperature)
        cut, warm = k.variable(self.largest), temperature > 0.0
        with k.when(warm):
            cut.set(self._cut(settings))
        coldness = warm.where(1.0 / temperature, 0.0)
        best, winners = k.variable(-math.inf, BLOCK), k.variable(k.number(0, BLOCK, I32))
        for column, lanes in k.blocks(self.size):
            values = self._load(column, lanes)
            with k.when((values >= cut).mask().differs(0)):
                ids = k.counting(BLOCK) + column.to(I32)
                score = (values - self.largest) * coldness + warm.where(self._noise(key, ids), 0.0)
                better = (values >= cut) & (score > best)
                best.set(better.where(score, best))
                winners.set(better.where(ids, winners))
        return best.equals(best.max()).where(winners, self.size).fold(Value.at_most).to(I64)

    def _noise(self, key: Value, ids: Value) -> Value:
        z = ids.to(I64) * GOLDEN + key
        for shift, factor in MIX:
            z = (z ^ z.unsigned_shift(shift)) * factor
        uniform = (z.unsigned_shift(64 - NOISE_BITS).to(I32).to(F32) + 0.5) * 2.0**-NOISE_BITS
        return 0.0 - log(self.k, 0.0 - log(self.k, uniform))

    def _cut(self, settings: Settings) -> Value:
        """The least logit that top-k, top-p and min-p keep, and that could win."""
        k, temperature, top_p = self.k, _real(settings.temperature), _real(settings.top_p)
        cut = k.variable(-math.inf)
        with k.when(settings.top_k > 0):
            cut.set(self._floor(settings.top_k))
            self._shortlist(cut)
            cut.set(self._bisect(cut, settings.top_k.to(F32), lambda at: self._above(self.values, self.listed, at)))
        with k.when(top_p < 1.0):
            total = k.variable(0.0)
            with k.when(settings.top_k.equals(0)):  # All that lies below this floor weighs less than 1 - top_p.
                total.set(self.mass(temperature))
                floor = log(k, (1.0 - top_p) * total / float(2 * self.size))
                cut.set(self.largest + temperature * floor)
                self._shortlist(cut)
            for at in k.range(0, self.listed * 4, BLOCK * 4):
                k.store(exp(k, (k.load(F32, self.values + at, BLOCK) - self.largest) / temperature), self.weights + at)
            with k.when(settings.top_k > 0):
                total.set(self._above(self.values, self.listed, cut, self.weights))
            cut.set(
                self._bisect(cut, top_p * total, lambda at: self._above(self.values, self.listed, at, self.weights))
            )
        return cut.at_least(self.largest + temperature * log(k, _real(settings.min_p)).at_least(-_NOISE_RANGE))

    def _floor(self, count: Value) -> Value:
        """A logit that at least `count` of the row reach, if it has that many."""
        lowest = self.k.number(-3e38)
        return self._bisect(lowest, count.to(F32), lambda at: self._above(self.maxima, _MAXIMA, at))

    def _shortlist(self, floor: Value) -> None:
        k = self.k
        self.listed.set(0)
        for column, lanes in k.blocks(self.size):
            for lane in k.lanes_of(self._load(column, lanes) >= floor):
                token = column + lane
                k.store(k.load(F32, self.logits + token * 4), self.values + self.listed * 4)
                k.store(token.to(I32), self.ids + self.listed * 4)
                self.listed.set(self.listed + 1)
        k.store(k.number(-math.inf, BLOCK), self.values + self.listed * 4)

    def _above(self, values: Value, count: Number, floor: Value, weights: Value | None = None) -> Value:
        """The weight of the values that reach `floor`, or their number."""
        k, total = self.k, self.k.variable(0.0, BLOCK)
        for at in k.range(0, count * 4, BLOCK * 4):
            weight = k.number(1.0) if weights is None else k.load(F32, weights + at, BLOCK)
            total.set(total + (k.load(F32, values + at, BLOCK) >= floor).where(weight, 0.0))
        return total.sum()

    def _bisect(self, floor: Value, need: Value, above: Callable[[Value], Value]) -> Value:
        """The largest float from `floor` to the largest logit at which `above` still reaches `need`."""

        def ordered(raw: Value) -> Value:  # Its own inverse: between a float's bits and an integer of the same rank.
            return raw ^ (raw >> 31 & 0x7FFFFFFF)

        low, high = (self.k.variable(ordered(bound.view(I32)).to(I64)) for bound in (floor, self.largest))
        with self.k.repeat(lambda: low < high):
            middle = (low + high + 1) >> 1
            enough = above(ordered(middle.to(I32)).view(F32)) >= need
            low.set(enough.where(middle, low))
            high.set(enough.where(high, middle - 1))
        return ordered(low.to(I32)).view(F32)
