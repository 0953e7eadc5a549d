"""Elementary functions from plain arithmetic, so that they vectorise and no system library decides a bit."""

import math
from collections.abc import Sequence

from .code import Code
from .values import F32, I16, I32, Value, shaped

LOG2_E = 1 / math.log(2)
ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to the nearest integer, which then stands in the low bits."""

_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151287, 0.00132647241)
"""A minimax fit of 2**x from -0.5 to 0.5, within 1e-7."""
_EXP2_SHORT = (1.0, 0.695116997, 0.227643996, 0.0770679489)
"""The same from 0 to 1, within 9e-5: a fortieth of what rounding to bfloat16 may add."""


def exp2(k: Code, x: Value) -> Value:
    """Exactly 1 at 0, and exactly 0 below -127."""
    return exp2_falling(k, x.at_most(128.0))


def exp2_falling(k: Code, x: Value) -> Value:
    """`exp2` for an `x` that is known to be at most 128."""
    x = x.at_least(-127.0)
    rounded = x + (ROUNDER + 127)
    return polynomial(k, x - (rounded - (ROUNDER + 127)), _EXP2) * (rounded.view(I32) << 23).view(F32)


def exp2_for_bf16(k: Code, x: Value) -> Value:
    """`exp2_falling` of a block that is about to be rounded to bfloat16, in half the instructions where AVX-512 is."""
    if "avx512dq" not in k.isa.features:
        return exp2_falling(k, x)
    every, down, as_usual = k.number(-1, element=I16), k.number(9, element=I32), k.number(4, element=I32)
    name, kind, halves = "llvm.x86.avx512.mask.{}.ps.512", shaped(F32, 16), []
    for half in (x.shuffle(range(16)), x.shuffle(range(16, 32))):
        fraction = k.intrinsic(name.format("reduce"), kind, half, down, half, every, as_usual)
        power = polynomial(k, fraction, _EXP2_SHORT)
        halves.append(k.intrinsic(name.format("scalef"), kind, power, half, half, every, as_usual))
    return halves[0].shuffle(range(32), halves[1])


def exp(k: Code, x: Value) -> Value:
    return exp2(k, x * LOG2_E)


def log(k: Code, x: Value) -> Value:
    """From the series of atanh, on a mantissa between sqrt(1/2) and sqrt(2)."""
    exponent = (x.view(I32) - 0x3F3504F3) >> 23
    mantissa = (x.view(I32) - (exponent << 23)).view(F32)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    result = k.fma(exponent.to(F32), math.log(2), z * polynomial(k, z * z, [2 / n for n in (1, 3, 5, 7, 9)]))
    return ((x > 0.0) & (x < math.inf)).where(result, x.equals(0.0).where(x.like(-math.inf), k.overloaded("sqrt", x)))


def cos_sin(k: Code, x: Value) -> tuple[Value, Value]:
    """Of a float64, from their series over the nearest turn. Within 1e-9 up to a million radians."""
    turns, rounder = x * (1 / math.tau), 1.5 * 2**52
    x = (turns - ((turns + rounder) - rounder)) * math.tau
    even, odd = ([(-1) ** n / math.factorial(2 * n + first) for n in range(12)] for first in range(2))
    return polynomial(k, x * x, even), polynomial(k, x * x, odd) * x


def polynomial(k: Code, x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total
