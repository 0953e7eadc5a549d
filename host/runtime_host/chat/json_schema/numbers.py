"""Writes a range of numbers in a form that llguidance and a reader of doubles both get right."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from ..keywords import Schema
from .branches import Branch
from .formats import MAX_EXACT

DIGITS = 15
"""llguidance can misread the last digit of a longer fraction."""
SMALLEST = 1e-22
"""llguidance nests a group for each digit of a bound, and limits how deeply groups nest."""


def number_schemas(branch: Branch, strict: bool) -> list[Schema]:
    """A bound beyond the exact integers is tightened to them if `strict`, and is otherwise left out."""
    schema: Schema = {"type": "integer" if branch.integer else "number"}
    (low, above), (high, inclusive) = branch.low, branch.high
    for name, bound, exclusive, sign in (("minimum", low, above, 1), ("maximum", high, not inclusive, -1)):
        if abs(bound) > MAX_EXACT:
            if strict and math.isfinite(bound):
                schema[name] = -sign * MAX_EXACT
        elif branch.integer or (bound == 0 and high - low >= 1):
            schema[f"exclusive{name.title()}" if exclusive else name] = bound
        else:
            schema[name] = _inclusive(bound, exclusive, sign)
    if branch.multiples:
        first, *others = ({"multipleOf": divisor} for divisor in branch.multiples)
        schema |= first | ({"allOf": others} if others else {})
    # llguidance overlooks the numbers whose digits begin a bound's, such as 1.2 under a maximum of 1.25.
    texts = [f"{Decimal(str(schema[name])):f}" for name in ("minimum", "maximum") if name in schema]
    starts = [float(text[:end]) for text in texts if "." in text for end in range(text.index(".") + 2, len(text) + 1)]
    values = [value for value in dict.fromkeys(starts) if value % 1 and branch.allows(value)]
    return [schema, {"enum": values}] if values else [schema]


def is_read_exactly(number: float) -> bool:
    """llguidance makes a double of all the digits, and then divides it by a power of ten."""
    if isinstance(number, int) or not abs(number) <= MAX_EXACT:
        return abs(number) <= MAX_EXACT
    decimal = Decimal(str(number))
    places = min(-int(decimal.as_tuple().exponent), 308)
    return places <= 0 or float(decimal.scaleb(places)) / float(10**places) == number


def _inclusive(bound: float, exclusive: bool, sign: int) -> float:
    """An exclusive bound moves inwards, since a long run of nines is below it as text but equal to it once parsed."""
    if not exclusive and bound % 1 == 0:
        return bound
    if abs(bound) < SMALLEST:
        return sign * SMALLEST if sign * bound >= 0 else 0
    context, decimal = Context(DIGITS, ROUND_CEILING if sign > 0 else ROUND_FLOOR), Decimal(str(bound))
    if not exclusive:
        return float(context.plus(decimal))
    return float(context.next_plus(decimal) if sign > 0 else context.next_minus(decimal))
