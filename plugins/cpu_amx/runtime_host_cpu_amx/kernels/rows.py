"""Row kernels: a task is one row, and touches no other. Several can therefore run back to back with no barrier.

Their arguments are `Rows`, the result first. Every row has room for a whole number of blocks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import mul
from typing import NamedTuple

import numpy as np

from runtime_host.spec import BLOCK, ERFC_SCALE, ERFC_TERMS, GELU_TANH, Ints

from ..jit.code import Code, Word
from ..jit.maths import LOG2_E, cos_sin, exp, exp2, exp2_falling, log, polynomial
from ..jit.values import F32, F64, I32, I64, Number, Value
from .codes import rotated


class Rows(NamedTuple):
    address: Word
    stride: Word = 0
    """In bytes. With none, all rows are the same one."""


def operands(k: Code, arguments: Value, row: Value, count: int) -> list[Value]:
    """The address of each operand's row."""
    records = [k.record(Rows, arguments, index) for index in range(count)]
    return [rows.address + row * rows.stride for rows in records]


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "copy": lambda k, a: a,
    "add": lambda k, a, b: a + b,
    "sub": lambda k, a, b: a - b,
    "mul": lambda k, a, b: a * b,
    "div": lambda k, a, b: a / b,
    "max": lambda k, a, b: a.at_least(b),
    "less": lambda k, a, b: (a < b).where(k.number(1.0), 0.0),
    "exp": exp,
    "log": log,
    "sqrt": lambda k, a: k.overloaded("sqrt", a),
    "hadamard": lambda k, a: rotated(k, a, ([1.0] * BLOCK, [BLOCK**-0.5] * BLOCK)),
}


def _times_sigmoid(k: Code, factor: Number, x: Value) -> Value:
    return factor / (exp2(k, x * -LOG2_E) + 1.0)


def _gelu(k: Code, x: Value) -> Value:
    size = k.overloaded("fabs", x)
    t = 1.0 / k.fma(size, ERFC_SCALE * math.sqrt(0.5), 1.0)
    series = polynomial(k, t, [term * -0.5 for term in ERFC_TERMS])
    return k.fma(series * (t * size), exp2_falling(k, x * x * (-0.5 * LOG2_E)), x.at_least(0.0))


def _gelu_tanh(k: Code, x: Value) -> Value:
    return x / (exp2(k, polynomial(k, x * x, [term * -LOG2_E for term in GELU_TANH]) * x) + 1.0)


NONLINEARITIES: Mapping[str, Callable[[Code, Value], Value]] = {
    "silu": lambda k, x: _times_sigmoid(k, x, x),
    "sigmoid": lambda k, x: _times_sigmoid(k, 1.0, x),
    "softplus": lambda k, x: x.at_least(0.0) + log(k, exp(k, k.overloaded("fabs", x) * -1.0) + 1.0),
    "tanh": lambda k, x: _times_sigmoid(k, 2.0, x * 2.0) - 1.0,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def apply(k: Code, function: str, first: Value, *others: Value) -> Value:
    """One of the FUNCTIONS, or a nonlinearity of the first operand times any other."""
    if function in FUNCTIONS:
        return FUNCTIONS[function](k, first, *others)
    return reduce(mul, others, NONLINEARITIES[function](k, first))


@dataclass(frozen=True)
class Elementwise:
    """On (out, width, *operands). The width is a number, so that one compiled kernel serves every size."""

    function: str
    count: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, width, *sources = operands(k, arguments, row, 2 + self.count)
        for at in k.range(0, width * 4, BLOCK * 4):
            k.store(apply(k, self.function, *(k.load(F32, source + at, BLOCK) for source in sources)), out + at)


@dataclass(frozen=True)
class Fold:
    """On (out, x): the sum or maximum of each run of columns."""

    function: str
    runs: int
    size: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        (out, x), combine = operands(k, arguments, row, 2), FUNCTIONS[self.function]
        nothing = 0.0 if self.function == "add" else -math.inf
        for run in k.range(0, self.runs):
            total = k.variable(nothing, BLOCK)
            for column, lanes in k.blocks(self.size):
                total.set(combine(k, k.load(F32, x + (run * self.size + column) * 4, lanes).pad(BLOCK, nothing), total))
            k.store(total.fold(lambda a, b: combine(k, a, b)), out + run * 4)


@dataclass(frozen=True)
class Gather:
    """On (out, x, count, moves): each move is an int32 column of `out`, then the column of `x` that goes there.

    A move fills `lanes` columns: with as many of `x` if `step` is 1, and with just that one if it is 0.
    """

    lanes: int
    step: int

    @classmethod
    def widest(cls, targets: Ints, sources: Ints) -> "Gather":
        """The one that needs the fewest moves to put each of `sources` at its target."""
        for lanes, step in product((BLOCK, BLOCK // 4), (1, 0)):
            if len(targets) % lanes == 0:
                target_steps, steps = (np.diff(each.reshape(-1, lanes)) for each in (targets, sources))
                if (target_steps == 1).all() and (steps == step).all():
                    return cls(lanes, step)
        return cls(1, 0)

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, x, count, moves = operands(k, arguments, row, 4)
        for move in k.range(moves, moves + count * 8, 8):
            target, source = (k.load(I32, move + offset).to(I64) for offset in (0, 4))
            k.store(k.load(F32, x + source * 4, self.lanes if self.step else None).splat(self.lanes), out + target * 4)


@dataclass(frozen=True)
class Choose:
    """On (out, width, x, stride of x, index): a copy of the row of `x` with that index."""

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, width, x, stride, index = operands(k, arguments, row, 5)
        source = x + k.load(I64, index) * stride
        for at in k.range(0, width * 4, BLOCK * 4):
            k.store(k.load(F32, source + at, BLOCK), out + at)


@dataclass(frozen=True)
class Normalise:
    """On (out, x, weight)."""

    runs: int
    size: int
    epsilon: float

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, x, weight = operands(k, arguments, row, 3)
        for start in k.range(0, self.runs * self.size, self.size):
            squares = k.variable(0.0, BLOCK)
            for column, lanes in k.blocks(self.size):
                values = k.load(F32, x + (start + column) * 4, lanes).pad(BLOCK)
                squares.set(k.fma(values, values, squares))
            scale = 1.0 / k.overloaded("sqrt", squares.sum() / float(self.size) + self.epsilon)
            for column, lanes in k.blocks(self.size):
                values = k.load(F32, x + (start + column) * 4, lanes) * scale
                k.store(values * k.load(F32, weight + column * 4, lanes), out + (start + column) * 4)


@dataclass(frozen=True)
class Standardise:
    """LayerNorm, on (out, x, weight, bias). The mean comes off before anything is squared, lest it drown the rest."""

    size: int
    epsilon: float

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, x, weight, bias = operands(k, arguments, row, 4)
        total, squares = k.variable(0.0, BLOCK), k.variable(0.0, BLOCK)
        for column, lanes in k.blocks(self.size):
            total.set(total + k.load(F32, x + column * 4, lanes).pad(BLOCK))
        mean = total.sum() / float(self.size)
        for column, lanes in k.blocks(self.size):
            centred = (k.load(F32, x + column * 4, lanes) - mean).pad(BLOCK)
            squares.set(k.fma(centred, centred, squares))
        scale = 1.0 / k.overloaded("sqrt", squares.sum() / float(self.size) + self.epsilon)
        for column, lanes in k.blocks(self.size):
            values, gain, shift = (k.load(F32, each + column * 4, lanes) for each in (x, weight, bias))
            k.store(k.fma((values - mean) * scale, gain, shift), out + column * 4)


@dataclass(frozen=True)
class Turns:
    """Angles, on (out, frequencies, position)."""

    half: int
    amplitude: float

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, frequencies, position = operands(k, arguments, row, 3)
        for column, lanes in k.blocks(self.half):
            angles = k.load(F32, frequencies + column * 4, lanes) * k.load(I64, position).to(F32)
            for side, values in enumerate(cos_sin(k, angles.to(F64))):
                k.store((values * self.amplitude).to(F32), out + (column + side * self.half) * 4)


@dataclass(frozen=True)
class Rotate:
    """On (out, x, angles)."""

    heads: int
    head_size: int
    half: int

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        out, x, angles = operands(k, arguments, row, 3)
        for head in k.range(0, self.heads * self.head_size, self.head_size):
            for column, lanes in k.blocks(self.half):
                at = (head + column) * 4
                a, b = (k.load(F32, x + at + offset, lanes) for offset in (0, self.half * 4))
                cos, sin = (k.load(F32, angles + column * 4 + offset, lanes) for offset in (0, self.half * 4))
                k.store(a * cos - b * sin, out + at)
                k.store(b * cos + a * sin, out + at + self.half * 4)
            for column, lanes in k.blocks(self.head_size - 2 * self.half):
                at = (head + 2 * self.half + column) * 4
                k.store(k.load(F32, x + at, lanes), out + at)
