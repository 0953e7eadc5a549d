"""Runs a few sequences through a Graph, in batches cut in different ways, over memory that is full of poison."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.spec import (
    PAGE_TOKENS,
    Attend,
    Batch,
    Device,
    Draw,
    Drawn,
    Extent,
    Floats,
    Graph,
    KVSpace,
    Overlapping,
    Segment,
    StateSpace,
)

from .signatures import spaces_of

MOST_ROWS = 256
PIECES = (1, 1, 2, 3, 5, 8, 16, 17)
MOST_GUESSES = 2
LONE_STEPS = 3
"""A Device may run a shape in one way when it is new, and replay it later."""
POISONED = 0
"""The page that stands for those which a ring has given up."""


@dataclass(frozen=True)
class Rows:
    """The sequences of a trial, end to end."""

    lengths: Sequence[int]
    tokens: NDArray[np.int64]
    wanted: NDArray[np.bool_]
    """The rows that are picked and compared."""
    inputs: Mapping[str, Floats] = field(default_factory=dict)
    draws: Sequence[Draw] = ()
    start: int = 0
    """The position of each sequence's first row. Only a Graph with no state can start past 0."""
    primed: bool = False
    """Whether all the keys are stored first, so that rows which see them all can run in pieces."""


class Piece(NamedTuple):
    lane: int
    """A copy of sequence `lane % len(lengths)`."""
    position: int
    rows: int
    guesses: int = 0
    """Further rows, which are run and then taken back, as rejected drafts are."""


Steps = Sequence[Sequence[Piece]]


class Outcome(NamedTuple):
    rows: list[int]
    """Which of the trial's rows each result is for."""
    values: Mapping[str, Floats]
    drawn: Sequence[Drawn]


def crowded(lengths: Sequence[int], copies: int = 1) -> Steps:
    """As few steps as can be."""
    steps: list[list[Piece]] = [[]]
    for lane, length in enumerate([*lengths] * copies):
        position = 0
        while position < length:
            if not (room := MOST_ROWS - sum(piece.rows for piece in steps[-1])):
                steps.append([])
                continue
            steps[-1].append(Piece(lane, position, min(room, length - position)))
            position += steps[-1][-1].rows
    return steps


def scattered(lengths: Sequence[int], rng: np.random.Generator) -> Steps:
    """Small pieces in changing company. The first sequence ends a row at a time, as a lone reply does."""
    left, steps = [lengths[0] - LONE_STEPS, *lengths[1:]], []
    done = [0] * len(left)
    while any(left):
        step = []
        for lane in rng.permutation(np.flatnonzero(left)).tolist():
            rows = min(left[lane], max(int(rng.choice(PIECES)), min(left[lane] - 40, 171)))
            step.append(Piece(lane, done[lane], rows, int(rng.integers(MOST_GUESSES + 1))))
            left[lane], done[lane] = left[lane] - rows, done[lane] + rows
        steps.append(step)
    return [*steps, *([Piece(0, done[0] + row, 1)] for row in range(LONE_STEPS))]


class Runner:
    def __init__(self, device: Device, graph: Graph) -> None:
        self._device, self._graph = device, graph
        self._program = device.compile(graph, MOST_ROWS, MOST_ROWS)
        self._spaces = spaces_of(graph)
        self._poison: dict[StateSpace, bytes] = {}

    def cuttings(self, rows: Rows, rng: np.random.Generator) -> list[Steps]:
        """Ways to run the rows that must all give the same results."""
        lengths = rows.lengths
        if rows.primed:
            return [crowded(lengths), [[each._replace(guesses=0) for each in step] for step in scattered(lengths, rng)]]
        whole = [[Piece(lane, 0, length)] for lane, length in enumerate(lengths)]
        causal = all(op.causal for op in self._graph.ops if isinstance(op, Attend))
        return [crowded(lengths, max(1, MOST_ROWS // sum(lengths))), scattered(lengths, rng) if causal else whole]

    def poison(self, rows: Rows) -> None:
        """Fill the program's buffers with NaN, or else with other tokens' results, and keep such a page of state."""
        nans = {name: np.full((MOST_ROWS, x.shape[1]), np.nan, np.float32) for name, x in rows.inputs.items()}
        draws = [rows.draws[0]] * MOST_ROWS if rows.draws else ()
        junk = Rows([MOST_ROWS], np.resize(rows.tokens[::-1], MOST_ROWS), np.ones(MOST_ROWS, bool), nans, draws)
        self.run(junk, crowded(junk.lengths))
        self._poison = {space: self._device.read_page(space, self._pages[space][0][0]) for space in self._spaces}

    def run(self, rows: Rows, steps: Steps) -> Outcome:
        self._allocate(rows.lengths, 1 + max(piece.lane for step in steps for piece in step))
        starts, found, drawn = np.cumsum([0, *rows.lengths]), list[int](), list[Drawn]()
        values: dict[str, list[Floats]] = {name: [] for name in self._graph.outputs}
        priming = crowded(rows.lengths) if rows.primed else ()
        for number, step in enumerate([*priming, *steps], -len(priming)):
            index, real = list[int](), list[bool]()
            for lane, position, count, guesses in step:
                first = starts[lane % len(rows.lengths)] + position
                index += [*range(first, first + count), *range(guesses)]
                real += [number >= 0] * count + [False] * guesses
            picks = np.flatnonzero(rows.wanted[index] & real).tolist()
            chosen = [index[pick] for pick in picks]
            known = rows.primed and number >= 0
            seen = [Piece(piece.lane, 0, rows.lengths[piece.lane]) if known else piece for piece in step]
            segments = [
                Segment(rows.start + piece.position, piece.rows + piece.guesses, dict(self._extents(extent)))
                for piece, extent in zip(step, seen, strict=True)
            ]
            draws = [rows.draws[row] for row in chosen] if rows.draws else ()
            inputs = {name: x[index] for name, x in rows.inputs.items()}
            result = self._program(Batch(segments, rows.tokens[index].tolist(), picks, draws, inputs))
            for name, op in self._graph.outputs.items():
                values[name].append(result.outputs[name] if op.picked else result.outputs[name][picks])
            found, drawn = found + chosen, [*drawn, *result.drawn]
            if self._poison:
                self._move(step[0])
        return Outcome(found, {name: np.concatenate(parts) for name, parts in values.items()}, drawn)

    def overlaps_rightly(self, rows: Rows) -> bool:
        """Whether steps that are started early, on tokens that are still being drawn, draw what steps in turn do."""
        program = self._program
        if not isinstance(program, Overlapping):
            return True
        lanes, turn = [0, 1, 2], (2, 0, 1)
        drawn: dict[bool, list[Sequence[Drawn]]] = {False: [], True: []}
        for early, found in drawn.items():
            self._allocate([LONE_STEPS], len(lanes))
            tokens, waits = rows.tokens[: len(lanes)].tolist(), []
            for at in range(LONE_STEPS):
                segments = [Segment(at, 1, dict(self._extents(Piece(lane, at, 1)))) for lane in lanes]
                inputs = {name: x[: len(lanes)] for name, x in rows.inputs.items()}
                waits.append(
                    program.start(Batch(segments, tokens, range(len(lanes)), rows.draws[at : at + len(lanes)], inputs))
                )
                while len(waits) > early:
                    found.append(waits.pop(0)().drawn)
                lanes, tokens = [lanes[i] for i in turn], [~i if early else found[-1][i].token for i in turn]
            found += [wait().drawn for wait in waits]
        return len({tuple(each.token for step in found for each in step) for found in drawn.values()}) == 1

    def _allocate(self, lengths: Sequence[int], lanes: int) -> None:
        """Give each lane its pages, in no order, and leave one spare."""
        self._pages: dict[StateSpace, list[list[int]]] = {}
        for space in self._spaces:
            longest = [lengths[lane % len(lengths)] + MOST_GUESSES for lane in range(lanes)]
            counts = [-(-rows // PAGE_TOKENS) if isinstance(space, KVSpace) else 1 + MOST_GUESSES for rows in longest]
            self._device.allocate(space, total := sum(counts) + 2)
            for page in range(total) if self._poison else ():
                self._device.write_page(space, page, self._poison[space])
            pages = np.random.default_rng(total).permutation(range(POISONED + 1, total))
            self._pages[space] = [part.tolist() for part in np.split(pages, np.cumsum(counts))]

    def _extents(self, piece: Piece) -> Iterator[tuple[str, Extent]]:
        end = piece.position + piece.rows + piece.guesses
        for space, lanes in self._pages.items():
            pages = lanes[piece.lane]
            if isinstance(space, KVSpace):
                behind = max(0, piece.position + 1 - space.window) // PAGE_TOKENS if space.window else 0
                yield space.name, Extent([POISONED] * behind + pages[behind : -(-end // PAGE_TOKENS)], end)
            else:
                yield space.name, Extent(pages[:1] * (piece.rows + 1) + pages[1 : 1 + piece.guesses], end)

    def _move(self, piece: Piece) -> None:
        """Move the page that a piece has just written, as the prefix cache does."""
        for space, lanes in self._pages.items():
            pages, spare = lanes[piece.lane], lanes[-1]
            at = (piece.position + piece.rows - 1) // PAGE_TOKENS if isinstance(space, KVSpace) else 0
            self._device.write_page(space, spare[0], self._device.read_page(space, pages[at]))
            self._device.write_page(space, pages[at], self._poison[space])
            pages[at], spare[0] = spare[0], pages[at]
