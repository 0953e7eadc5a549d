"""Writes branches back as a schema for llguidance. It may allow less than they do, and never more."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, combinations, islice, permutations
from typing import Any

from ..keywords import Place, Schema, TooComplex, Unenforceable
from .algebra import Algebra
from .branches import ANY_OF_KIND, NOTHING, Branch, Constant, Members, Not, Term, both, intersection
from .formats import PATTERNS
from .numbers import number_schemas
from .patterns import (
    MAX_REQUIRED_LENGTH,
    avoiding,
    complement_of,
    escape,
    for_json,
    is_unsatisfiable,
    matches,
    names_rare_control,
    string_error,
)
from .reader import MAX_DEPTH

MAX_KEYS = 5000
"""llguidance recurses on an object's keys, and each different key is a lexeme."""
MAX_ITEMS = 4096
"""Each counted item is a rule of its own."""
MAX_COMBINATIONS = 1024
"""How many arrays of unique items, or sets of keys, are listed one by one."""
MAX_REPEATED_KEYS = 20_000
CONTAINS_POSITIONS = 4
"""An item that an array must contain is among the first few."""
_RARE_CONTROLS = frozenset(map(chr, [*range(32), 127])) - frozenset("\n\r\t\b\f")


class Writer:
    def __init__(self, algebra: Algebra, root: Term, strict: bool) -> None:
        self._algebra, self._strict = algebra, strict
        self._unwritable: set[Term] = set()
        self.errors: dict[Place, Unenforceable] = {}
        """If there are any, the schema is of no use."""
        self.needs_escapes = False
        r"""Whether a constant or a pattern has a character that only \u can write."""
        while True:  # A pass may learn something that changes what it has already written.
            before = len(self._unwritable), self.needs_escapes
            self._written: dict[Term, Any] = {}
            self._definitions: Schema = {}
            self._keys: set[str] = set()
            self._heights: dict[Term, int] = {}
            self._depth = self._deepest = 0
            top = self._term(root)
            if self.errors or before == (len(self._unwritable), self.needs_escapes):
                break
        self.schema: Schema | None = None if top is False else {} if top is True else top
        """None if no value fits."""
        if self.schema is not None and self._definitions:
            self.schema = self.schema | {"$defs": self._definitions}

    def _term(self, term: Term) -> Any:
        if not term or term in self._unwritable:
            return not term
        if term in self._written:
            self._reach(self._depth + self._heights.get(term, 0))
            return self._written[term]
        branches = self._algebra.branches(term)
        if all(branch.kind not in ("array", "object") for branch in branches):
            self._written[term] = self._union(term, branches)
            return self._written[term]
        name = str(len(self._written))
        self._written[term] = {"$ref": f"#/$defs/{name}"}
        outer, self._deepest = self._deepest, 0
        self._depth += 1
        self._reach(self._depth)
        body = self._union(term, branches)
        self._depth -= 1
        self._heights[term], self._deepest = self._deepest - self._depth, max(outer, self._deepest)
        if body is False:
            self._unwritable.add(term)
            return False
        self._definitions[name] = body
        return self._written[term]

    def _reach(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise TooComplex(f"it is nested over {MAX_DEPTH} deep")
        self._deepest = max(self._deepest, depth)

    def _union(self, term: Term, branches: list[Branch]) -> Any:
        """Leaves out the branches that cannot be written. To lose a whole type that way is an error.

        A negated term is only one way for its parent to differ from another schema, so the parent reports that loss.
        """
        options: list[Schema] = []
        written: set[str] = set()
        dropped: dict[str, Place] = {}
        for branch in branches:
            if place := _why_unwritable(branch):
                dropped[branch.kind] = place
                continue
            try:
                parts = self._branch(branch)
            except Unenforceable as error:
                self.errors.setdefault(error.place, error)
                parts = [{}]
            options += parts
            if parts:
                written.add(branch.kind)
            elif place := _negation_in(
                *map(branch.value_of, branch.required), *branch.prefix, *(each.term for each in branch.contains)
            ):
                dropped[branch.kind] = place
        for kind, place in dropped.items():
            if kind not in written and not _negation_in(term):
                reason = f"a grammar cannot tell the {kind}s that it allows from those that it forbids"
                self.errors.setdefault(place, Unenforceable(place, reason))
                options.append({})
        return options[0] if len(options) == 1 else {"anyOf": options} if options else False

    def _branch(self, branch: Branch) -> list[Schema]:
        self._algebra.charge(1 + len(branch.properties) * max(len(branch.members), 1))
        if branch.error:
            raise branch.error
        if branch.values is not None:
            if branch.kind == "string" and not _RARE_CONTROLS.isdisjoint("".join(branch.values)):
                self.needs_escapes = True
            return [{"enum": [int(v) if isinstance(v, float) and v.is_integer() else v for v in branch.values]}]
        if branch.kind == "number":
            return number_schemas(branch, self._strict)
        if branch.kind == "string":
            return [self._string(branch)]
        return self._arrays(branch) if branch.kind == "array" else self._objects(branch)

    def _string(self, branch: Branch) -> Schema:
        patterns = _all_patterns(branch)
        if patterns and branch.min_size > MAX_REQUIRED_LENGTH:
            reason = f"with a pattern, it may be at most {MAX_REQUIRED_LENGTH}"
            raise Unenforceable(branch.size_place or ((), "schema"), reason)
        self.needs_escapes |= any(map(names_rare_control, patterns))
        # chat/formats reads this schema, so a plain date keeps its name. With more limits, llguidance gives up on both.
        is_plain = not branch.min_size and branch.max_size == math.inf
        dates = [name for name in ("date", "date-time", "time") if is_plain and patterns == [PATTERNS[name]]]
        parts = [{"format": name} for name in (*branch.formats, *dates)] + [
            {"pattern": for_json(pattern)} for pattern in patterns
        ]
        return {"type": "string"} | _sizes(branch, "Length") | ({"allOf": parts} if parts[1:] else dict(*parts))

    def _arrays(self, branch: Branch) -> list[Schema]:
        if branch.min_size > MAX_ITEMS:
            raise Unenforceable(branch.size_place or ((), "schema"), f"it is over {MAX_ITEMS}")
        if branch.unique and branch.max_size > 1:
            return self._unique_arrays(branch, branch.unique)
        if branch.contains:
            placed = filter(self._algebra.is_possible, _placements(branch))
            if arrays := [array for each in placed for array in self._arrays(each)]:
                return arrays
            if _negation_in(*(each.term for each in branch.contains)):
                return []
            raise Unenforceable(branch.contains[0].place, "none of the first items can meet it")
        if MAX_ITEMS < branch.max_size < math.inf:
            branch = replace(branch, max_size=MAX_ITEMS if self._strict else math.inf)
        prefix = [self._term(term) for term in branch.prefix[: int(min(branch.max_size, len(branch.prefix)))]]
        items = self._term(branch.items) if branch.max_size > len(prefix) else False
        if any(each is False for each in [*prefix, items][: branch.min_size]):
            return []
        return [
            {"type": "array", "items": items} | ({"prefixItems": prefix} if prefix else {}) | _sizes(branch, "Items")
        ]

    def _unique_arrays(self, branch: Branch, place: Place) -> list[Schema]:
        """Lists the arrays: in every order if they are few, and otherwise in the order of the schema's values."""
        choices = self._algebra.branches(branch.items)
        if not branch.prefix and all(each.values is not None for each in choices):
            values = [(Constant(json.dumps(value)),) for each in choices for value in each.values or ()]
            sizes = range(branch.min_size, int(min(branch.max_size, len(values))) + 1)
            for arrange in (permutations, combinations):
                rows = list(islice(chain.from_iterable(arrange(values, size) for size in sizes), MAX_COMBINATIONS + 1))
                if len(rows) <= MAX_COMBINATIONS:
                    self._term(branch.items)  # This reports anything that is wrong with the values.
                    plain = Branch("array", contains=branch.contains)
                    arrays = (replace(plain, min_size=len(row), max_size=len(row), prefix=row) for row in rows)
                    return [
                        each
                        for array in arrays
                        if self._has_contents(array)
                        for each in self._arrays(replace(array, contains=()))
                    ]
        raise Unenforceable(place, "a grammar can only keep items apart if they come from a short list of values")

    def _has_contents(self, array: Branch) -> bool:
        """Whether an array of constants meets its `contains`."""
        for each in array.contains:
            met = [self._algebra.branches(both(item, each.term)) for item in array.prefix[each.start :]]
            certain = sum(any(not (part.inexact or part.error) for part in parts) for parts in met)
            if certain < each.low or sum(map(bool, met)) > each.high:
                return False
        return True

    def _objects(self, branch: Branch) -> list[Schema]:
        listed_names, groups, rest = self._unlisted(branch)
        keys = list(dict.fromkeys(branch.keys + listed_names))
        self._keys.update(keys)
        if len(self._keys) > MAX_KEYS:
            raise TooComplex(f"the schema has over {MAX_KEYS} different keys")
        properties = {key: self._is_name(branch, key) and self._term(branch.value_of(key)) for key in keys}
        if any(properties[key] is False for key in branch.required):
            return []
        others = self._other_keys(branch, keys, groups, rest)
        for pattern, value in others.get("patternProperties", {}).items():
            # llguidance intersects a listed key's schema with its pattern's, and cannot if the two are recursive.
            if isinstance(value, dict) and "$ref" in value:
                properties |= {key: True for key in keys if properties[key] == value and matches(pattern, key)}
        schema = {"type": "object", "properties": properties, "required": list(branch.required)} | others
        return _with_key_counts(schema, branch) if branch.size_place else [schema]

    def _is_name(self, branch: Branch, key: str) -> bool:
        name: Term = (Constant(json.dumps(key)),)
        return all(self._term(both(term, name)) is not False for term, _ in branch.names)

    def _unlisted(self, branch: Branch) -> tuple[list[str], dict[str, Term], Term]:
        """The keys that `propertyNames` lists, the terms for keys that match a pattern, and the term for the rest."""
        groups, rest = self._pattern_groups(branch), self._rest(branch, None)
        if not branch.names or (not groups and self._algebra.is_empty(rest)):
            return [], groups, rest
        place = branch.names[0][1]
        names = self._algebra.apply([ANY_OF_KIND["string"]], sum((term for term, _ in branch.names), ()))
        if all(each.values is not None for each in names):
            return [key for each in names for key in each.values or ()], {}, NOTHING
        if (pattern := _name_pattern(names, place)) is None:
            return [], groups, rest
        if any(each != pattern for each in groups):
            raise Unenforceable(place, "it cannot be combined with patternProperties")
        return [], groups or {pattern: rest}, NOTHING

    def _other_keys(self, branch: Branch, keys: list[str], groups: dict[str, Term], rest: Term) -> Schema:
        """The keywords for keys that are not listed."""
        self.needs_escapes |= any(map(names_rare_control, groups))
        patterns, additional = {pattern: self._term(term) for pattern, term in groups.items()}, self._term(rest)
        if self.needs_escapes and patterns and not all(map(str.isprintable, keys)):
            return {"additionalProperties": False}  # Such a key has two spellings, and llguidance excludes only one.
        if self.needs_escapes and additional is not False and (keys or patterns):
            # llguidance would let an additional key spell a listed one with \u, and so escape that key's schema.
            patterns, additional = patterns or {complement_of(keys): additional}, False
        if additional is False:
            patterns = {pattern: value for pattern, value in patterns.items() if value is not False}
        for pattern in filter(patterns.__contains__, groups):
            # llguidance holds a listed key to the pattern that it matches, even if that stands for the other keys.
            for term in (branch.value_of(key) for key in keys if matches(pattern, key)):
                if self._algebra.is_empty(both(term, groups[pattern])) and not self._algebra.is_empty(term):
                    place = branch.names[0][1] if branch.names else branch.members[0].place
                    raise Unenforceable(place, "a listed key and the unlisted keys like it share no value")
        patterns = {for_json(pattern): value for pattern, value in patterns.items() if _leaves_a_key(pattern, keys)}
        return ({"patternProperties": patterns} if patterns else {}) | {"additionalProperties": additional}

    def _rest(self, branch: Branch, pattern: str | None) -> Term:
        """The term for an unlisted key that matches this pattern, or that matches none."""
        term: Term = ()
        for each in branch.members:
            if each.pattern == pattern if each.pattern is not None else pattern not in each.except_patterns:
                term = both(term, each.term)
        return term

    def _pattern_groups(self, branch: Branch) -> dict[str, Term]:
        """llguidance takes only patterns that no key matches two of, so those that overlap share all their terms."""
        patterned = {each.pattern: each for each in branch.members if each.pattern is not None}
        groups: list[tuple[list[str], Term]] = []
        for pattern, members in patterned.items():
            joined, term = [pattern], self._rest(branch, pattern)
            for group in list(groups):
                self._algebra.charge(20 * len(group[0]))
                if any(not is_unsatisfiable(string_error((other, pattern))) for other in group[0]):
                    self._check_overlap(members, term, group[1])
                    groups.remove(group)
                    joined, term = group[0] + joined, both(group[1], term)
            groups.append((joined, term))
        return {"|".join(patterns): term for patterns, term in groups}

    def _check_overlap(self, members: Members, first: Term, second: Term) -> None:
        is_empty = self._algebra.is_empty
        if is_empty(both(first, second)) and not (is_empty(first) and is_empty(second)):
            raise Unenforceable(members.place, "a key can match two of its patterns, whose schemas share no value")


def _negation_in(*terms: Term) -> Place | None:
    negations = (part for term in terms for part in term if isinstance(part, Not) and part != NOTHING[0])
    return next((part.place for part in negations), None)


def _why_unwritable(branch: Branch) -> Place | None:
    return branch.inexact or next((place for each, place in branch.except_patterns if avoiding(each) is None), None)


def _all_patterns(branch: Branch) -> list[str]:
    avoided = [each for pattern, _ in branch.except_patterns for each in avoiding(pattern) or ()]
    patterns = [pattern for pattern in branch.patterns if pattern != "^"] + avoided
    return patterns + ([complement_of(branch.except_values)] if branch.except_values else [])


def _leaves_a_key(pattern: str, listed: list[str]) -> bool:
    """If the pattern matches only listed keys, llguidance allows a comma that no key can follow."""
    taken = [key for key in listed if matches(pattern, key)]
    return not is_unsatisfiable(string_error((pattern, complement_of(taken)) if taken else (pattern,)))


def _name_pattern(names: list[Branch], place: Place) -> str | None:
    """One pattern for the keys that these strings allow, or None if they allow all."""
    options = []
    for each in names:
        if each.error:
            raise each.error
        limits = _all_patterns(each)
        if each.min_size or each.max_size < math.inf:
            limits.append(f"^(?s:.){{{each.min_size},{'' if each.max_size == math.inf else each.max_size}}}$")
        if each.values is not None:
            limits = [f"^({'|'.join(map(escape, each.values))})$"]
        if len(limits) > 1 or each.formats or _why_unwritable(each):
            raise Unenforceable(place, "a key can be held to one list of values, one pattern or one range of lengths")
        if not limits:
            return None
        options += limits
    return "|".join(options)


def _with_key_counts(schema: Schema, branch: Branch) -> list[Schema]:
    """llguidance counts keys only where no listed key is optional, so each choice of those is its own object."""
    properties, required = schema["properties"], schema["required"]
    optional = [key for key, value in properties.items() if value is not False and key not in required]
    needed, room = max(branch.min_size - len(required), 0), branch.max_size - len(required)
    is_open = schema["additionalProperties"] is not False or "patternProperties" in schema
    closed = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    place = branch.size_place or ((), "schema")

    def requiring(base: Schema, keys: tuple[str, ...], only: bool) -> Schema:
        absent = dict.fromkeys(set(optional) - set(keys), False) if only else {}
        return base | {"properties": properties | absent, "required": [*required, *keys]}

    if room == math.inf and not needed:
        return [schema]
    options: Iterator[Schema]
    if room >= len(optional):
        base = schema if room == math.inf else closed
        options = (requiring(base, keys, False) for keys in combinations(optional, needed))
    else:
        sizes = range(needed, int(room) + 1)
        options = (requiring(closed, keys, True) for size in sizes for keys in combinations(optional, size))
    limit = min(MAX_COMBINATIONS, MAX_REPEATED_KEYS // (len(properties) + 1))
    objects = list(islice(options, limit + 1))
    if len(objects) > limit:
        raise Unenforceable(place, f"there are over {limit} ways to choose the keys")
    if is_open and needed <= 1:
        counts = _sizes(
            replace(branch, max_size=min(branch.max_size, MAX_ITEMS) if room < math.inf else room), "Properties"
        )
        objects.append(requiring(schema, (), True) | counts)
    if is_open and not objects:
        raise Unenforceable(place, "a grammar cannot tell repeated keys apart")
    return objects


def _placements(branch: Branch) -> Iterator[Branch]:
    """Arrays in which the items that must be contained come one after another, near the start."""
    for offset in range(CONTAINS_POSITIONS + len(branch.prefix)):
        placed, start = replace(branch, contains=()), offset
        for each in branch.contains:
            if each.low > min(each.high, MAX_ITEMS):
                return
            start = max(start, each.start)
            others: Term = (Not(each.term, each.place),) if each.high < math.inf else ()
            prefix = (others,) * start + (each.term,) * each.low
            placed = intersection(
                placed, Branch("array", min_size=len(prefix) * bool(each.low), prefix=prefix, items=others)
            )
            start += each.low
        yield placed


def _sizes(branch: Branch, noun: str) -> Schema:
    sizes = {
        f"min{noun}": branch.min_size or None,
        f"max{noun}": branch.max_size if branch.max_size < math.inf else None,
    }
    return {name: size for name, size in sizes.items() if size is not None}
