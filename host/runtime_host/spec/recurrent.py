"""Ops that carry state from one row of a sequence to the next. Each lowers to a `Scan`."""

import numpy as np

from .core import Graph, Input, Map, Op, Reduce, Scan, Take, op
from .ops import repeat
from .state import RecurrentSpace
from .weights import Weight


def _body_inputs(space: RecurrentSpace, *rows: Op) -> list[Op]:
    """What a Scan's body reads: the state, then one row of each of `rows`."""
    return [Input("state", space.width), *(Input(str(index), x.width) for index, x in enumerate(rows))]


@op
class CausalConv(Op):
    """Filter each column along the sequence. `weight` is (columns, taps), and its last tap meets the current row.

    The state is each column's latest `taps - 1` values, the oldest first.
    """

    x: Op
    weight: Weight
    space: RecurrentSpace
    layer: int

    def measure(self) -> int:
        width, taps = self.weight.shape
        self.require(width == self.x.width and taps > 1, f"{self.weight.name} needs {self.x.width} rows of 2 or more")
        self.require(self.space.width == width * (taps - 1), "its state does not fit its space")
        return width

    def lower(self) -> Op:
        width, taps = self.weight.shape
        state, x = _body_inputs(self.space, self.x)
        column = np.arange(width * taps, dtype=np.int32)
        window = np.column_stack([column[:-width].reshape(width, -1), column[-width:]])
        products = Take((state, x), window.ravel()) * Weight.of(self.weight.name, self.weight.floats().ravel())
        body = Graph({"out": Reduce("add", products, taps), "state": Take((state, x), window[:, 1:].ravel())})
        return Scan((self.x,), body, self.space, self.layer)


@op
class GatedDelta(Op):
    """The gated delta rule. Each head keeps a matrix S of (value columns, key columns), and for each row does:

        S = S * exp(log_decay)
        S = S + outer(rate * (value - S @ key), key)
        out = S @ query

    `log_decay` and `rate` have a column for each head. Consecutive heads may share a query and key head, which the
    caller has already normalised and scaled.
    """

    queries: Op
    keys: Op
    values: Op
    log_decay: Op
    rate: Op
    key_size: int
    space: RecurrentSpace
    layer: int

    def measure(self) -> int:
        heads, (key_heads, rest) = self.rate.width, divmod(self.keys.width, self.key_size)
        self.require(self.queries.width == self.keys.width and self.log_decay.width == heads, "its operands differ")
        self.require(not (rest or heads % key_heads or self.values.width % heads), "heads do not fit")
        self.require(self.space.width == self.values.width * self.key_size, "its state does not fit its space")
        return self.values.width

    def lower(self) -> Op:
        rows = (self.queries, self.keys, self.values, Map("exp", (self.log_decay,)), self.rate)
        state, query, key, value, decay, rate = _body_inputs(self.space, *rows)
        size, value_size = self.key_size, value.width // rate.width
        # Lay each query and key head under every row of the matrices that share it.
        by_head = np.arange(key.width, dtype=np.int32).reshape(-1, size)
        spread = by_head.repeat(value.width // len(by_head), axis=0).ravel()
        query, key = Take((query,), spread), Take((key,), spread)
        state = state * repeat(decay, value_size * size)
        correction = (value - Reduce("add", state * key, size)) * repeat(rate, value_size)
        state = state + repeat(correction, size) * key
        return Scan(rows, Graph({"out": Reduce("add", state * query, size), "state": state}), self.space, self.layer)
