"""The normal form of a schema: a union of branches, each of one JSON type, whose children are worked out on demand."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from ..keywords import Path, Place, Unenforceable
from .patterns import matches

T = TypeVar("T")
KINDS = ("null", "boolean", "number", "string", "array", "object")


class Subschema(NamedTuple):
    path: Path
    negated: bool
    """Whether its values are being excluded. It is then read as the most lenient validator reads it."""


class Constant(NamedTuple):
    text: str


class Not(NamedTuple):
    term: "Term"
    place: Place


Term = tuple[Subschema | Constant | Not, ...]
"""What a value must all meet. The empty term allows any value."""
NOTHING: Term = (Not((), ((), "schema")),)


def both(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    """What meets two lists of conditions: the first, then the rest of the second."""
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


class Members(NamedTuple):
    """A term for the values of all the keys that match `pattern`, apart from the exceptions."""

    term: Term
    place: Place
    pattern: str | None = None
    except_names: frozenset[str] = frozenset()
    except_patterns: tuple[str, ...] = ()

    def covers(self, key: str) -> bool:
        if self.pattern is not None:
            return matches(self.pattern, key)
        return key not in self.except_names and not any(matches(each, key) for each in self.except_patterns)


class Contains(NamedTuple):
    """Between `low` and `high` of the items from `start` on meet the term."""

    term: Term
    place: Place
    start: int = 0
    low: int = 1
    high: float = math.inf


@dataclass(frozen=True, slots=True)
class Branch:
    kind: str
    values: dict[Any, None] | None = None
    """If given, the only scalars allowed, in order. They already meet every other field."""
    min_size: int = 0
    max_size: float = math.inf
    """Of a string, an array or an object."""
    size_place: Place | None = field(default=None, compare=False)

    low: tuple[float, bool] = (-math.inf, False)
    """With whether it is exclusive, so that the greater tuple is the tighter bound."""
    high: tuple[float, bool] = (math.inf, True)
    """With whether it is inclusive, so that the lesser tuple is the tighter bound."""
    integer: bool = False
    multiples: tuple[float, ...] = ()

    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    except_values: frozenset[str] = frozenset()
    except_patterns: tuple[tuple[str, Place], ...] = ()

    prefix: tuple[Term, ...] = ()
    items: Term = ()
    contains: tuple[Contains, ...] = ()
    unique: Place | None = None

    properties: dict[str, Term] = field(default_factory=dict)
    declared: tuple[str, ...] = ()
    """The keys that a `properties` lists, in the order that they are written."""
    required: tuple[str, ...] = ()
    members: tuple[Members, ...] = ()
    names: tuple[tuple[Term, Place], ...] = ()

    evaluated_items: float = 0
    all_keys_evaluated: bool = False
    """These two, `declared` and the patterns of `members` tell the `unevaluated` keywords what is left to them."""

    inexact: Place | None = None
    """The branch holds values that this keyword forbids, so it counts as not empty but is never written."""
    error: Unenforceable | None = None
    """Likewise, but the schema is refused if a reply could reach the branch."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.declared, *self.required, *self.properties]))

    def value_of(self, key: str) -> Term:
        term = self.properties.get(key, ())
        for members in self.members:
            if members.term and members.covers(key):
                term = both(term, members.term)
        return term

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def allows(self, value: Any) -> bool:
        """For a scalar of this branch's kind."""
        if self.values is not None:
            return value in self.values
        if self.kind == "number":
            divisors = self.multiples + (1,) * self.integer
            whole = all((Fraction(str(value)) / Fraction(str(each))).denominator == 1 for each in divisors)
            return whole and self.low <= (value, False) and (value, True) <= self.high
        return (
            self.min_size <= len(value) <= self.max_size
            and value not in self.except_values
            and all(matches(pattern, value) for pattern in self.patterns)
            and all(matches(name, value, "format") for name in self.formats)
            and not any(matches(pattern, value) for pattern, _ in self.except_patterns)
        )


ANY_OF_KIND = {kind: Branch(kind) for kind in KINDS} | {
    "null": Branch("null", {None: None}),
    "boolean": Branch("boolean", {True: None, False: None}),
}
EVERYTHING = list(ANY_OF_KIND.values())


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def intersection(a: Branch, b: Branch) -> Branch:
    """Of two branches of one kind. It may be empty."""
    if a is ANY_OF_KIND[a.kind] or b is ANY_OF_KIND[a.kind]:
        return b if a is ANY_OF_KIND[a.kind] else a
    flags: dict[str, Any] = {"inexact": a.inexact or b.inexact, "error": a.error or b.error}
    if a.values is not None or b.values is not None:
        listed, other = (a, b) if a.values is not None else (b, a)
        return Branch(a.kind, dict.fromkeys(filter(other.allows, listed.values or ())), **flags)
    length = max(len(a.prefix), len(b.prefix))
    return Branch(
        a.kind,
        min_size=max(a.min_size, b.min_size),
        max_size=min(a.max_size, b.max_size),
        size_place=a.size_place or b.size_place,
        low=max(a.low, b.low),
        high=min(a.high, b.high),
        integer=a.integer or b.integer,
        multiples=both(a.multiples, b.multiples),
        patterns=both(a.patterns, b.patterns),
        formats=both(a.formats, b.formats),
        except_values=a.except_values | b.except_values,
        except_patterns=both(a.except_patterns, b.except_patterns),
        prefix=tuple(both(a.item(index), b.item(index)) for index in range(length)),
        items=both(a.items, b.items),
        contains=both(a.contains, b.contains),
        unique=a.unique or b.unique,
        properties=a.properties | {key: both(a.properties.get(key, ()), term) for key, term in b.properties.items()},
        declared=both(a.declared, b.declared),
        required=both(a.required, b.required),
        members=both(a.members, b.members),
        names=both(a.names, b.names),
        evaluated_items=max(a.evaluated_items, b.evaluated_items),
        all_keys_evaluated=a.all_keys_evaluated or b.all_keys_evaluated,
        **flags,
    )
