"""A mixture of experts: one op shares each row out, and another runs the experts that got a share."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .core import Linear, Map, Op, Reduce, Take, op
from .ops import Gated, Nonlinearity, repeat
from .weights import Weight


@op
class Route(Op):
    """The softmax of each row in its `count` largest columns, and 0 in the others. A tie goes to the earlier column.

    With `normalise`, the softmax is over those columns alone.
    """

    logits: Op
    count: int
    normalise: bool

    def measure(self) -> int:
        self.require(0 < self.count <= self.logits.width, f"it cannot choose {self.count} of {self.logits.width}")
        return self.logits.width

    def lower(self) -> Op:
        x, width = self.logits, self.width
        own, other = np.divmod(np.arange(width * width, dtype=np.int32), width)
        mine, theirs, earlier = Take((x,), own), Take((x,), other), Weight.of("route.earlier", other < own)
        not_beaten = Map("less", (Map("less", (theirs, mine)), earlier))
        rank = Reduce("add", Map("max", (Map("less", (mine, theirs)), not_beaten)), width)
        odds = Map("exp", (x - repeat(Reduce("max", x, width), width),))
        kept = odds * Map("less", (rank, float(self.count)))
        return kept / repeat(Reduce("add", kept if self.normalise else odds, width), width)


@op
class Experts(Op):
    """The sum over the experts of `share * down(function(gate(x)) * up(x))`, with products as in `Linear`.

    `shares` has a column for each expert. At most `count` in a row are not 0, unless the row holds a NaN, which must
    reach the result. Each weight is all the experts' matrices, one below another: `gate` and `up` are
    (experts * inner, x.width), and `down` is (experts * x.width, inner). Their formats may differ.
    """

    function: Nonlinearity
    x: Op
    shares: Op
    count: int
    gate: Weight
    up: Weight
    down: Weight

    @property
    def inner(self) -> int:
        return self.down.shape[1]

    def measure(self) -> int:
        experts, width = self.shares.width, self.x.width
        fits = self.gate.shape == self.up.shape == (experts * self.inner, width)
        self.require(fits and self.down.shape[0] == experts * width, f"{self.gate.name} and its fellows do not fit")
        self.require(0 < self.count <= experts, f"it cannot choose {self.count} of {experts}")
        return width

    def lower(self) -> Op:
        """Runs every expert, so it costs `experts / count` times what it need."""
        down, experts, width = self.down, self.shares.width, self.width

        def side_by_side() -> NDArray[Any]:
            return down.read().reshape(experts, width, -1).swapaxes(0, 1).reshape(width, -1)

        wide = replace(down, shape=(width, experts * self.inner), read=side_by_side, identity=None)
        hidden = Gated(self.function, Linear(self.x, self.gate), Linear(self.x, self.up))
        return Linear(hidden * repeat(self.shares, self.inner), wide)
