"""The ops beyond the core. Each is defined by its lowering, and a Device implements one only to be faster."""

import math
from typing import Literal

import numpy as np

from .core import Embed, Map, Op, Reduce, Take, op
from .weights import BLOCK, Floats, Weight

Nonlinearity = Literal["silu", "sigmoid", "softplus", "tanh", "gelu", "gelu_tanh"]

ERFC_SCALE = 0.3275911
ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
"""Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erfc."""
GELU_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
"""With these as (a, b), the tanh form of GELU is x * sigmoid(a * x + b * x**3)."""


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
class LayerNorm(Op):
    """Centre each row and scale it to a variance of 1, then scale by `weight` and add `bias`."""

    x: Op
    weight: Weight
    bias: Weight | None
    epsilon: float

    def measure(self) -> int:
        shapes = {vector.shape for vector in (self.weight, self.bias) if vector is not None}
        self.require(shapes == {(self.x.width,)}, f"{self.weight.name} and its bias need {self.x.width} values")
        return self.x.width

    def lower(self) -> Op:
        mean = Reduce("add", self.x, self.width) / self.width
        scaled = RMSNorm(self.x - repeat(mean, self.width), self.weight, self.epsilon)
        return scaled if self.bias is None else scaled + self.bias


@op
class Hadamard(Op):
    """The orthonormal Walsh-Hadamard transform of each run of 32 columns, which spreads an outlier over its run."""

    x: Op

    def measure(self) -> int:
        self.require(self.x.width % BLOCK == 0, f"{BLOCK} does not divide {self.x.width}")
        return self.x.width

    def lower(self) -> Op:
        x, column = self.x, np.arange(self.width, dtype=np.int32)
        for apart in (1 << n for n in range(BLOCK.bit_length() - 1)):
            x = x * Weight.of("hadamard.sign", np.where(column & apart, -1, 1)) + Take((x,), column ^ apart)
        return x * (1 / math.sqrt(BLOCK))


@op
class Angles(Op):
    """What `Rope` turns by: the cosines, then the sines, of the row's position times `frequencies`, times `amplitude`.

    Each angle is rounded to float32 first. Models are trained so, and at long positions that rounding shows.
    """

    frequencies: Weight
    amplitude: float
    context: int
    """Every position is less than this. The lowering is a table with as many rows."""

    def measure(self) -> int:
        return 2 * self.frequencies.shape[0]

    def lower(self) -> Op:
        def read() -> Floats:
            angles = np.outer(np.arange(self.context, dtype=np.float32), self.frequencies.floats()).astype(np.float64)
            return np.hstack([trig(angles) * self.amplitude for trig in (np.cos, np.sin)], dtype=np.float32)

        return Embed(Weight(self.frequencies.name, (self.context, self.width), "f32", read), by="position")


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
class Activation(Op):
    """A function of each element. "gelu" is the form with erf, and "gelu_tanh" its usual approximation."""

    function: Nonlinearity
    x: Op

    def lower(self) -> Op:
        x, negated = self.x, self.x * -1.0
        positive, size = Map("max", (x, 0.0)), Map("max", (x, negated))
        match self.function:
            case "silu":
                return x / (Map("exp", (negated,)) + 1.0)
            case "sigmoid":
                return Map("div", (1.0, Map("exp", (negated,)) + 1.0))
            case "softplus":
                return positive + Map("log", (Map("exp", (size * -1.0,)) + 1.0,))
            case "tanh":
                return Activation("sigmoid", x * 2.0) * 2.0 - 1.0
            case "gelu_tanh":
                return x * Activation("sigmoid", (x * x * GELU_TANH[1] + GELU_TANH[0]) * x)
            case "gelu":
                return positive - _erfc(size * math.sqrt(0.5)) * size * 0.5


def _erfc(x: Op) -> Op:
    """The complementary error function, for x >= 0."""
    t = Map("div", (1.0, x * ERFC_SCALE + 1.0))
    series = t * ERFC_TERMS[-1]
    for term in reversed(ERFC_TERMS[:-1]):
        series = (series + term) * t
    return series * Map("exp", (x * x * -1.0,))


@op
class Gated(Op):
    """`function(gate) * up`."""

    function: Nonlinearity
    gate: Op
    up: Op

    def measure(self) -> int:
        self.require(self.gate.width == self.up.width, "its operands differ in width")
        return self.gate.width

    def lower(self) -> Op:
        return Activation(self.function, self.gate) * self.up


@op
class Sample(Op):
    """Make `batch.draws`, one for each picked row of `logits`. It has no columns.

    Its lowering is not to the core: the executor fetches the logits, and draws on the host.
    """

    logits: Op

    def measure(self) -> int:
        self.require(self.picked, "it needs picked rows")
        return 0
