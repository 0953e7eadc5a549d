"""Checks each kernel of a miniature, and then its whole step, for accuracy and for batch invariance."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.executor.lowering import lower, substitute
from runtime_host.spec import (
    BLOCK,
    FLOAT_TYPES,
    Attend,
    Device,
    Embed,
    Floats,
    Graph,
    Input,
    Linear,
    Op,
    Pick,
    Sample,
    Store,
)

from .draws import disagreement, plain_draws, questions
from .miniature import POSITIONS, Miniature
from .oracle import Oracle
from .records import Check
from .signatures import STEP, space_of
from .trials import MOST_ROWS, Outcome, Rows, Runner, crowded

LENGTHS = (41, 1, 18, 25)
LONG_LENGTHS = (549, 34, 1)
"""For attention, which treats a long sequence in parts."""
FLOOR = 2**-15
"""What float32 arithmetic may add to any tolerance."""
MARGINS = {"worst": 3, "typical": 2}
"""How many times the oracle's rounding error a Device's may be."""
LOGITS = "<logits>"


class Figure(NamedTuple):
    error: float
    tolerance: float
    subject: str


class Finding(NamedTuple):
    figure: Figure
    """The one that came closest to its tolerance, or went furthest past it."""
    invariant: bool

    @property
    def passed(self) -> bool:
        return self.figure.error <= self.figure.tolerance


class Checker:
    def __init__(self, device: Device, miniature: Miniature, seed: int) -> None:
        self._device, self._miniature, self._rng = device, miniature, np.random.default_rng(seed)
        self._traced = cache(self._trace)

    @np.errstate(all="ignore")
    def check(self, name: str) -> Check:
        """An input can lie on an edge that a right kernel rounds the other way, so a miss gets two more draws."""
        attempt = self._step() if name.startswith(STEP) else self._kernel(self._miniature.kernels[name])
        findings = [attempt(0)]
        if not findings[0].passed:
            findings += attempt(1), attempt(2)
        finding = sorted(findings, key=lambda finding: _share(finding.figure))[len(findings) // 2]
        error, tolerance, subject = finding.figure
        report = f"{subject} is {error:.2g}, and rounding allows {tolerance:.2g}" if error < np.inf else subject
        return Check(
            status="pass" if finding.passed else "fail",
            error=error if error < np.inf else None,
            tolerance=tolerance,
            invariant=all(finding.invariant for finding in findings),
            report=report,
        )

    def _kernel(self, op: Op) -> Callable[[int], Finding]:
        if isinstance(op, Sample):
            logits = Pick(Input("logits", self._miniature.vocabulary))
            return partial(self._sample, Runner(self._device, Graph({}, (Sample(logits),))))
        inputs: dict[Op, Input] = {}
        graph = Graph({"out": _alone(op, inputs)})
        runner = Runner(self._device, graph)

        def attempt(number: int) -> Finding:
            findings = [self._compare(graph, runner, rows, _row_figures) for rows in self._rows(op, inputs, number)]
            return Finding(max((each.figure for each in findings), key=_share), all(f.invariant for f in findings))

        return attempt

    def _step(self) -> Callable[[int], Finding]:
        graph = self._miniature.graph
        sampled = dict(zip([LOGITS], (op.logits for op in graph.effects if isinstance(op, Sample)), strict=False))
        graph = Graph({**graph.outputs, **sampled}, graph.effects)
        runner = Runner(self._device, graph)

        def attempt(number: int) -> Finding:
            rows = self._fresh(graph, LENGTHS)
            count = len(rows.tokens)
            rows = replace(rows, wanted=self._rng.random(count) < 0.7, draws=plain_draws(count) if sampled else ())
            finding = self._compare(graph, runner, rows, _step_figures)
            if finding.passed and sampled and not runner.overlaps_rightly(rows):
                return finding._replace(figure=Figure(np.inf, FLOOR, "steps that overlap draw other tokens"))
            return finding

        return attempt

    def _sample(self, runner: Runner, number: int) -> Finding:
        logits, draws, kinds = questions(self._miniature.vocabulary, self._rng)
        count = len(draws)
        rows = Rows([count - 7, 7], np.zeros(count, np.int64), np.ones(count, bool), {"logits": logits}, draws)
        outcomes = self._outcomes(runner, rows)
        return Finding(_draw_figure(outcomes, lambda _, row, at: logits[row], rows, kinds), _invariant(outcomes))

    def _rows(self, op: Op, inputs: Mapping[Op, Input], number: int) -> Iterator[Rows]:
        """What an op is tried on. Most get what the ops before them make of random tokens, which suits any op."""
        rng, graph = self._rng, Graph({"out": op})
        if isinstance(op, Attend):
            rows = replace(self._fresh(graph, LONG_LENGTHS), primed=not op.causal)
            count, ends = len(rows.tokens), np.cumsum(rows.lengths)
            wanted = rng.random(count) < 32 / count
            wanted[ends - 1] = wanted[ends[0] - 30 :: 3] = True
            values = {x.name: rng.standard_normal((count, x.width), np.float32) for x in inputs.values()}
            values[inputs[op.queries].name] *= 1.5 / op.scale / op.space.head_size**0.5
            yield replace(rows, wanted=wanted, inputs=values)
            return
        rows, traced = self._fresh(graph, LENGTHS), self._traced(number)
        count = len(rows.tokens)
        rows = replace(rows, inputs={x.name: np.resize(traced[of], (count, x.width)) for of, x in inputs.items()})
        rows = rows if space_of(op) else replace(rows, start=int(rng.integers(POSITIONS - MOST_ROWS)))
        yield replace(rows, wanted=rng.random(count) < 0.7) if isinstance(op, Pick) else rows
        if isinstance(op, Linear) and op.weight.format != "f32":
            yield replace(rows, inputs={inputs[op.x].name: _unroundable(count, op.x.width, rng)})

    def _fresh(self, graph: Graph, lengths: tuple[int, ...]) -> Rows:
        count, ops = sum(lengths), graph.ops
        vocabulary = min((op.table.shape[0] for op in ops if isinstance(op, Embed) and op.by == "token"), default=1)
        tokens = self._rng.permutation([0, vocabulary - 1, *self._rng.integers(vocabulary, size=count - 2)])
        inputs = {x.name: self._rng.standard_normal((count, x.width), np.float32) for x in ops if isinstance(x, Input)}
        return Rows(lengths, tokens, np.ones(count, bool), inputs)

    def _trace(self, number: int) -> Mapping[Op, Floats]:
        """Every op's result in one whole step of the oracle. Each number gives another."""
        ops = {str(index): op for index, op in enumerate(self._miniature.ops) if op.width}
        values = _expected(Graph(ops), self._fresh(self._miniature.graph, LENGTHS), Oracle())
        return {op: values[name] for name, op in ops.items()}

    def _outcomes(self, runner: Runner, rows: Rows) -> list[Outcome]:
        runner.poison(rows)
        return [runner.run(rows, steps) for steps in runner.cuttings(rows, self._rng)]

    def _compare(self, graph: Graph, runner: Runner, rows: Rows, judge: Callable[..., Iterator[Figure]]) -> Finding:
        def oracle(**settings: Any) -> NDArray[np.float64]:
            return _joined(_expected(graph, rows, Oracle(only_picks=judge is _row_figures, **settings)))

        expected = oracle()
        rounded = oracle(rounding=True, rounds_results=getattr(self._device, "rounds_results", False))
        finite = np.nan_to_num(expected, posinf=0, neginf=0)
        sizes = np.maximum(abs(finite).max(axis=1, keepdims=True), _rms(finite)) + np.finfo(np.float32).tiny
        rounding, edges = _distance(rounded, expected) / sizes, np.zeros_like(sizes)
        coded = any(isinstance(op, Store) and op.space.format not in FLOAT_TYPES for op in graph.ops)
        for nudge in (1, -1) if coded else ():
            edges = np.maximum(edges, _distance(oracle(nudge=nudge), expected).max(axis=1, keepdims=True) / sizes)
        outcomes, figures = self._outcomes(runner, rows), list[Figure]()
        for outcome in outcomes:
            at = np.cumsum(rows.wanted)[outcome.rows] - 1
            errors = _distance(_joined(outcome.values), expected[at]) / sizes[at]
            if not np.isfinite(errors).all():
                return Finding(Figure(np.inf, FLOOR, "it gives a NaN or an infinity where it should not"), True)
            figures += judge(np.maximum(errors - MARGINS["worst"] * edges[at], 0), rounding)
        if rows.draws:
            figures.append(_draw_figure(outcomes, lambda outcome, _, at: outcome.values[LOGITS][at], rows, None))
        return Finding(max(figures, key=_share), _invariant(outcomes))


def _row_figures(errors: NDArray[np.float64], rounding: NDArray[np.float64]) -> Iterator[Figure]:
    yield Figure(float(errors.max()), MARGINS["worst"] * float(rounding.max()) + FLOOR, "the worst error")
    yield Figure(_rms(errors), MARGINS["typical"] * _rms(rounding) + FLOOR / 4, "the typical error")


def _step_figures(errors: NDArray[np.float64], rounding: NDArray[np.float64]) -> Iterator[Figure]:
    """In a whole step, rounding sends a few rows to other experts or codes, so the middle row is judged."""
    error, allowed = (np.quantile(np.sqrt(np.square(x).mean(axis=1)), q) for x, q in ((errors, 0.5), (rounding, 0.8)))
    yield Figure(float(error), MARGINS["typical"] * float(allowed) + FLOOR / 4, "the median row's error")


def _draw_figure(
    outcomes: list[Outcome], logits: Callable[[Outcome, int, int], Floats], rows: Rows, kinds: list[str] | None
) -> Figure:
    """Copies of a row that drew the same are judged once."""
    answers = {}
    for outcome in outcomes:
        for at, (row, drawn) in enumerate(zip(outcome.rows, outcome.drawn, strict=True)):
            answers[row, drawn] = logits(outcome, row, at)
    error, row = max((disagreement(values, rows.draws[row], drawn), row) for (row, drawn), values in answers.items())
    wrong = f"it draws the wrong token, given {kinds[row] if kinds else 'its own logits'}"
    return Figure(error, FLOOR, "the error in a logprob" if error < np.inf else wrong)


def _alone(op: Op, inputs: dict[Op, Input]) -> Op:
    """The op, reading Inputs in place of its sources."""

    def source(of: Op) -> Op:
        return _alone(of, inputs) if isinstance(of, Store) else inputs.setdefault(of, Input(str(len(inputs)), of.width))

    return substitute(op, Op, source)


def _expected(graph: Graph, rows: Rows, oracle: Oracle) -> Mapping[str, Floats]:
    graph = lower(Graph(graph.outputs), oracle)
    return Runner(oracle, graph).run(replace(rows, draws=()), crowded(rows.lengths)).values


def _unroundable(count: int, width: int, rng: np.random.Generator) -> Floats:
    """Rows that no allowed rounding changes, which leave a product no excuse: blocks of bytes times a power of two."""
    blocks = rng.integers(-127, 128, (count, -(-width // BLOCK), BLOCK))
    blocks[..., 0] = 127
    scaled = rng.permuted(blocks, axis=2) * 2.0 ** rng.integers(-8, -4, (*blocks.shape[:2], 1))
    return np.asarray(scaled.reshape(count, -1)[:, :width], np.float32)


def _invariant(outcomes: list[Outcome]) -> bool:
    first: dict[int, object] = {}
    for outcome in outcomes:
        for at, row in enumerate(outcome.rows):
            bits = [x[at].tobytes() for x in outcome.values.values()], outcome.drawn[at : at + 1]
            if first.setdefault(row, bits) != bits:
                return False
    return True


def _joined(values: Mapping[str, Floats]) -> NDArray[np.float64]:
    return np.hstack(list(values.values()), dtype=np.float64)


def _distance(got: NDArray[np.float64], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0, abs(got - expected))


def _rms(values: NDArray[np.float64]) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _share(figure: Figure) -> float:
    return figure.error / figure.tolerance
