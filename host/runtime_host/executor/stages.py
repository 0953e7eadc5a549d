"""Runs a range of a model's layers alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from runtime_host.spec import (
    Batch,
    Draw,
    Floats,
    Graph,
    Input,
    Obstacle,
    Op,
    Program,
    Sampling,
    StateError,
    pages_for,
)

from .lowering import compile_graph, rewrite
from .pages import Scope
from .spaces import Spaces
from .state import State

_GREEDY = Draw(Sampling(temperature=0), 0, np.zeros(0, np.int32), 0)


@dataclass
class Stages:
    """Its ops are the lowered ones that serve, so a Device can share their weights between the programs."""

    sampler: Graph
    hidden: Sequence[Op]
    vocabulary: int
    context: int
    most_rows: int
    _programs: dict[tuple[int, int | None], Program] = field(default_factory=dict)

    def run(
        self, spaces: Spaces, tokens: Sequence[int], start: int, end: int | None, hidden: Floats | None
    ) -> Floats | int:
        self._check(tokens, start, end, hidden)
        if spaces.pool.room < pages_for(len(tokens)):
            raise StateError(Obstacle.NO_ROOM, "Requests hold the pages that the stage needs.")
        if (start, end) not in self._programs:
            self._programs[start, end] = compile_graph(self._graph(start, end), spaces.device, self.most_rows, 1)
        state, results = State(spaces, Scope("", "lossless")), []
        try:
            for at in range(0, len(tokens), self.most_rows):
                chunk = tokens[at : at + self.most_rows]
                batch = Batch([state.segment(at, len(chunk))], chunk)
                if hidden is not None:
                    batch.inputs = {"hidden": np.asarray(hidden[at : at + len(chunk)], np.float32)}
                if end is None and at + len(chunk) == len(tokens):
                    batch.picks, batch.draws = [len(chunk) - 1], [_GREEDY]
                results.append(self._programs[start, end](batch))
                for tail in state.tails:  # Its pages lack the other layers, so they stay out of the cache.
                    tail.settle(at + len(chunk))
        finally:
            state.close()
        return results[-1].drawn[0].token if end is None else np.vstack([each.outputs["hidden"] for each in results])

    def _check(self, tokens: Sequence[int], start: int, end: int | None, hidden: Floats | None) -> None:
        layers, shape = len(self.hidden), (len(tokens), self.hidden[0].width) if start else None
        rules = {
            f"1 to {self.context} tokens": 0 < len(tokens) <= self.context,
            f"token ids below {self.vocabulary}": all(0 <= token < self.vocabulary for token in tokens),
            f"a range within layers 0 to {layers - 1}": 0 <= start <= (start if end is None else end) < layers,
            f"hidden states of shape {shape}" if start else "no hidden states, from layer 0": shape
            == (None if hidden is None else np.shape(hidden)),
        }
        for need, met in rules.items():
            if not met:
                raise StateError(Obstacle.OUT_OF_BOUNDARY, f"A stage needs {need}.")

    def _graph(self, start: int, end: int | None) -> Graph:
        graph = self.sampler if end is None else Graph({"hidden": self.hidden[end]})
        if start:
            given = {op: op for op in self.hidden[:start]}
            given[self.hidden[start]] = Input("hidden", self.hidden[start].width)
            graph = rewrite(graph, lambda op: op, given)
            # The embeddings follow from the tokens, so any stage may read them.
            if not set(graph.ops).isdisjoint(self.hidden[1:start]):
                message = f"A stage cannot start at layer {start}: later layers read an earlier one's keys."
                raise StateError(Obstacle.OUT_OF_BOUNDARY, message)
        return graph
