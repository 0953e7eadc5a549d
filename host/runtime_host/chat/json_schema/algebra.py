"""Intersection and subtraction of unions of branches."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ..keywords import Place, TooComplex
from .branches import (
    EVERYTHING,
    NOTHING,
    Branch,
    Constant,
    Contains,
    Members,
    Not,
    Subschema,
    Term,
    both,
    intersection,
    kind_of,
)
from .patterns import is_unsatisfiable, string_error

MAX_BRANCHES = 2048
MAX_WORK = 400_000
"""Counted in branches and their keys, not in time, so that a schema always gets the same grammar."""
MAX_LOOKAHEAD = 6
"""How many levels of required children are searched for a proof that a branch is empty."""
MAX_NEGATIONS = 2
"""A schema that negates itself would otherwise nest its negations for ever."""
MAX_DIFFERENCES = 24
"""The ways to differ from the other parts of a oneOf multiply, so only the first few of them are kept."""


class TooManyCombinations(TooComplex):
    def __init__(self) -> None:
        super().__init__("the schema's alternatives combine in too many ways")


class Algebra:
    def __init__(self, apply_subschema: Callable[[list[Branch], Subschema], list[Branch]]) -> None:
        self._apply_subschema = apply_subschema
        self._branches: dict[Term, list[Branch]] = {}
        self._searching: set[Term] = set()
        self._work = 0

    def branches(self, term: Term) -> list[Branch]:
        if term not in self._branches:
            self._branches[term] = self.apply(EVERYTHING, term)
        return self._branches[term]

    def apply(self, branches: list[Branch], term: Term) -> list[Branch]:
        """The part of the branches that meets the term."""
        for part in sorted(term, key=lambda part: isinstance(part, Not)):
            if isinstance(part, Subschema):
                branches = self._apply_subschema(branches, part)
            elif isinstance(part, Constant):
                branches = self.intersect(branches, constants([json.loads(part.text)]))
            else:
                branches = self.subtract(branches, self.branches(part.term), part.place)
        return branches

    def intersect(self, first: list[Branch], second: list[Branch]) -> list[Branch]:
        products = (intersection(a, b) for a in first for b in second if a.kind == b.kind)
        return self.union(filter(self.is_possible, products))

    def union(self, branches: Iterable[Branch]) -> list[Branch]:
        """Merges lists of values, and leaves out repeats."""
        groups: dict[object, list[Branch]] = {}
        values: dict[str, dict[Any, None]] = {}
        kept: list[Branch] = []
        for branch in branches:
            if branch.values is not None and not (branch.inexact or branch.error):
                if branch.kind not in values:
                    kept.append(Branch(branch.kind, values.setdefault(branch.kind, {})))
                values[branch.kind].update(branch.values)
                continue
            key = branch.kind, branch.required, branch.prefix, branch.low, tuple(branch.properties.values())
            if branch not in (group := groups.setdefault(key, [])):
                group.append(branch)
                kept.append(branch)
            if len(kept) > MAX_BRANCHES:
                raise TooComplex(f"it makes over {MAX_BRANCHES} alternatives")
        return kept

    def subtract(self, branches: list[Branch], excluded: list[Branch], place: Place) -> list[Branch]:
        """The part of the branches that is in none of `excluded`. What cannot be expressed is marked `inexact`."""
        kept = []
        for branch in branches:
            exact, inexact = ([], [branch]) if branch.inexact else ([branch], [])
            for other in excluded:
                if other.kind == branch.kind:
                    parts = [part for each in exact for part in self._difference(each, other, place)]
                    exact = self.union(part for part in parts if not part.inexact)
                    crowded = place[1] == "oneOf" and len(exact) > MAX_DIFFERENCES
                    if crowded or any(part.inexact for part in parts):
                        inexact = [replace(branch, inexact=place)]
                    exact = exact[:MAX_DIFFERENCES] if crowded else exact
            kept += exact + inexact
        return self.union(kept)

    def is_empty(self, term: Term) -> bool:
        """True only if that is certain."""
        if term in self._branches:
            return not self._branches[term]
        if NOTHING[0] in term:
            return True
        if term in self._searching or len(self._searching) >= MAX_LOOKAHEAD:
            return False
        self._searching.add(term)
        try:
            return not self.branches(term)
        finally:
            self._searching.remove(term)

    def is_possible(self, branch: Branch) -> bool:
        """False only if the branch is certainly empty."""
        self.charge(
            1
            + len(branch.required) * max(len(branch.members), 1)
            + (len(branch.properties) + len(branch.values or ())) // 8
        )
        if branch.values is not None:
            return bool(branch.values)
        if branch.kind == "number":
            (low, exclusive), (high, inclusive) = branch.low, branch.high
            if branch.integer and math.isfinite(low):
                low, exclusive = math.floor(low) + 1 if exclusive else math.ceil(low), False
            return low < high or (low == high and inclusive and not exclusive)
        if max(branch.min_size, len(branch.required)) > branch.max_size:
            return False
        if branch.kind == "array":
            indices = range(min(branch.min_size, len(branch.prefix) + 1))
            wanted = [both(each.term, branch.items) for each in branch.contains if each.low and not branch.prefix]
            return not any(map(self.is_empty, [*map(branch.item, indices), *wanted]))
        if branch.kind == "object":
            return not any(self.forbids(branch, key) for key in branch.required)
        if branch.patterns or branch.formats:
            if any(pattern in branch.patterns for pattern, _ in branch.except_patterns):
                return False
            self.charge(20)
            return not is_unsatisfiable(_string_error(branch))
        return True

    def tags(self, branch: Branch) -> dict[str, set[tuple[str, Any]]]:
        """The required keys that are known to have a list of values. They tell most unions' parts apart cheaply."""
        known = {key: self._branches.get(branch.value_of(key)) for key in branch.required}
        return {
            key: {(part.kind, value) for part in parts for value in part.values or ()}
            for key, parts in known.items()
            if parts and all(part.values is not None for part in parts)
        }

    def forbids(self, branch: Branch, key: str) -> bool:
        names = (both(term, (Constant(json.dumps(key)),)) for term, _ in branch.names)
        return self.is_empty(branch.value_of(key)) or any(map(self.is_empty, names))

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooManyCombinations

    def _difference(self, branch: Branch, other: Branch, place: Place) -> list[Branch]:
        self.charge(10 + 2 * len(other.properties))
        common = intersection(branch, other)
        if not self.is_possible(common):
            return [branch]
        if branch.values is not None:
            parts = [replace(branch, values={value: None for value in branch.values if not other.allows(value)})]
        else:
            parts = [intersection(branch, part) for part in self._violations(branch, other, place)]
        self.charge(5 * len(parts))
        parts = [
            replace(branch, inexact=place) if _is_too_negated(part) or _is_too_hard(part) else part for part in parts
        ]
        if other.inexact or other.error:
            parts.append(replace(common, inexact=place))
        return list(filter(self.is_possible, parts))

    def _violations(self, branch: Branch, other: Branch, place: Place) -> Iterator[Branch]:
        """Each way in which a value of `branch` might fail to be in `other`."""
        kind = branch.kind
        if other.values is not None and kind == "number":
            for low, high in pairwise([-math.inf, *sorted(other.values), math.inf]):
                yield Branch(kind, low=(low, True), high=(high, False))
        elif other.values is not None:
            yield Branch(kind, except_values=frozenset(other.values))
        if other.except_values:
            yield Branch(kind, dict.fromkeys(sorted(other.except_values)))
        if other.min_size > branch.min_size:
            yield Branch(kind, max_size=other.min_size - 1, size_place=place)
        if other.max_size < branch.max_size:
            yield Branch(kind, min_size=int(other.max_size) + 1, size_place=place)
        if other.low > branch.low and math.isfinite(other.low[0]):
            yield Branch(kind, high=other.low)
        if other.high < branch.high and math.isfinite(other.high[0]):
            yield Branch(kind, low=other.high)
        yield from (Branch(kind, except_patterns=((pattern, place),)) for pattern in other.patterns)
        yield from (Branch(kind, patterns=(pattern,)) for pattern, _ in other.except_patterns)
        if kind == "array":
            yield from _array_violations(branch, other, place)
        if kind == "object":
            yield from self._object_violations(branch, other, place)
        conditions = {*other.multiples, *other.formats, *other.names} - {
            *branch.multiples,
            *branch.formats,
            *branch.names,
        }
        if conditions or other.integer > branch.integer or (other.unique and not branch.unique):
            yield Branch(kind, inexact=place)

    def _object_violations(self, branch: Branch, other: Branch, place: Place) -> Iterator[Branch]:
        missing = [key for key in other.required if key not in branch.required]
        foreign = [key for key in missing if key not in branch.declared]
        if foreign and place[1] == "oneOf":
            # To lack a key that only the other part lists is the ordinary way to differ, and it costs no declared key.
            yield from (Branch("object", properties={foreign[0]: NOTHING}), Branch("object", inexact=place))
            return
        yield from (Branch("object", properties={key: NOTHING}) for key in missing)
        for key in dict.fromkeys(branch.keys + other.keys):
            if not set(term := other.value_of(key)) <= set(branch.value_of(key)):
                yield Branch("object", properties={key: (Not(term, place),)}, required=(key,))
        closed = any(
            each.term == NOTHING and each.pattern is None and not each.except_patterns for each in branch.members
        )
        if not closed and any(each.term and each not in branch.members for each in other.members):
            yield Branch("object", inexact=place)


def _string_error(branch: Branch) -> str:
    high = None if branch.max_size == math.inf else int(branch.max_size)
    return string_error(branch.patterns, branch.formats, branch.min_size, high)


def _is_too_hard(branch: Branch) -> bool:
    """Whether llguidance gives up on finding a string that meets it."""
    error = _string_error(branch) if branch.patterns or branch.formats else ""
    return bool(error) and not is_unsatisfiable(error)


def _is_too_negated(branch: Branch) -> bool:
    terms = [*branch.properties.values(), *branch.prefix, branch.items, *(each.term for each in branch.contains)]
    for _ in range(MAX_NEGATIONS + 1):
        terms = [part.term for term in terms for part in term if isinstance(part, Not) and part.term]
    return bool(terms)


def _array_violations(branch: Branch, other: Branch, place: Place) -> Iterator[Branch]:
    for index, term in enumerate(other.prefix):
        if term:
            yield Branch("array", min_size=index + 1, prefix=((),) * index + ((Not(term, place),),))
    if other.items and branch.max_size > (start := len(other.prefix)):
        yield Branch("array", min_size=start + 1, contains=(Contains((Not(other.items, place),), place, start),))
    for each in other.contains:
        if each.low:
            yield Branch("array", prefix=((),) * each.start, items=(Not(each.term, place),))
        if each.low > 1 or each.high < math.inf:
            yield Branch("array", inexact=place)


def constants(values: list[Any]) -> list[Branch]:
    scalars: dict[str, dict[Any, None]] = {}
    branches = []
    for value in values:
        if isinstance(value, list):
            prefix = tuple((Constant(json.dumps(item)),) for item in value)
            branches.append(Branch("array", min_size=len(value), max_size=len(value), prefix=prefix))
        elif isinstance(value, dict):
            properties: dict[str, Term] = {key: (Constant(json.dumps(item)),) for key, item in value.items()}
            closed = Members(NOTHING, ((), "const"), except_names=frozenset(value))
            branches.append(Branch("object", properties=properties, required=tuple(value), members=(closed,)))
        else:
            scalars.setdefault(kind_of(value), {})[value] = None
    return [Branch(kind, each) for kind, each in scalars.items()] + branches
