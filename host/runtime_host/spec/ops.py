"""The ops beyond the core. Each is defined by its lowering, and a Device implements one only to be faster."""

from typing import Literal

import numpy as np

from .core import Map, Op, Reduce, Take, op
from .weights import Weight


def columns(x: Op, start: int, count: int) -> Op:
    return Take((x,), np.arange(start, start + count, dtype=np.int32))


def repeat(x: Op, times: int) -> Op:
    """Each column `times` over: a a b b."""
    return Take((x,), np.arange(x.width, dtype=np.int32).repeat(times))


def tiled(weight: Weight, width: int) -> Weight:
    """A vector repeated whole to `width`: a b a b."""
    return Weight.of(weight.name, np.tile(weight.floats(), width // weight.shape[0]))


@op
class RMSNorm(Op):
    """Scale each run of `len(weight)` columns to a mean square of 1, then by `weight`."""

    x: Op
    weight: Weight
    epsilon: float

    def measure(self) -> int:
        self.require(self.x.width % self.weight.shape[0] == 0, f"{self.weight.name} does not divide {self.x.width}")
        return self.x.width

    def lower(self) -> Op:
        size = self.weight.shape[0]
        root = Map("sqrt", (Reduce("add", self.x * self.x, size) / size + self.epsilon,))
        return self.x / repeat(root, size) * tiled(self.weight, self.width)


@op
class Rope(Op):
    """Rotate each head. `angles` holds n cosines, then n sines; columns i and i + n of a head turn by angle i.

    Columns past 2n stay as they are.
    """

    x: Op
    angles: Op
    head_size: int

    def measure(self) -> int:
        self.require(self.x.width % self.head_size == 0 and self.angles.width <= self.head_size, "heads do not fit")
        return self.x.width

    def lower(self) -> Op:
        half, column = self.angles.width // 2, np.arange(self.width, dtype=np.int32)
        within = column % self.head_size
        first, turned = within < half, within < 2 * half
        partner = Take((self.x,), np.where(first, column + half, column - half))
        cos, sin = (Take((self.angles,), within % half + start) for start in (0, half))
        rotated = self.x * cos + partner * sin * Weight.of("rope.sign", np.where(first, -1, 1))
        return rotated if turned.all() else Take((rotated, self.x), np.where(turned, column, column + self.width))


@op
class Gated(Op):
    """`function(gate) * up`."""

    function: Literal["silu"]
    gate: Op
    up: Op

    def measure(self) -> int:
        self.require(self.gate.width == self.up.width, "its operands differ in width")
        return self.gate.width

    def lower(self) -> Op:
        return self.gate / (Map("exp", (self.gate * -1.0,)) + 1.0) * self.up


@op
class Sample(Op):
    """Make `batch.draws`, one for each picked row of `logits`. It has no columns.

    Its lowering is not to the core: the executor fetches the logits, and draws on the host.
    """

    logits: Op

    def measure(self) -> int:
        self.require(self.picked, "it needs picked rows")
        return 0
