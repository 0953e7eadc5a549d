"""Applies the keywords of a schema, of any draft, to branches."""

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from ..keywords import KEYWORDS, Path, Place, Schema, TooComplex, Unenforceable, follow
from .algebra import Algebra, constants
from .branches import ANY_OF_KIND, EVERYTHING, NOTHING, Branch, Contains, Members, Subschema, Term, intersection
from .formats import ALIASES, BUILT_IN, MAX_EXACT, NUMBER_FORMATS, PATTERNS
from .numbers import DIGITS, is_read_exactly
from .patterns import is_unsatisfiable, length_error, matches_everything, string_error, translate
from .references import DRAFT_2019, DRAFT_2020, Document

MAX_DEPTH = 64
"""llguidance recurses on nesting and references, and a stack overflow would end the process."""
DRAFTS = {
    **dict.fromkeys(("divisibleBy", "extends", "disallow"), range(3, 4)),
    **dict.fromkeys(("dependencies",), range(3, DRAFT_2019)),
    **dict.fromkeys(("const", "contains", "propertyNames"), range(6, DRAFT_2020 + 1)),
    **dict.fromkeys(("if",), range(7, DRAFT_2020 + 1)),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), range(DRAFT_2019, DRAFT_2020 + 1)),
    **dict.fromkeys(("prefixItems",), range(DRAFT_2020, DRAFT_2020 + 1)),
}
"""The drafts that have a keyword, where not all do. It is enforced in the others too, but cannot be relied on there."""
_RANKS = {keyword: rank for rank, keyword in enumerate(KEYWORDS)}
_KINDS = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("minLength", "maxLength", "pattern"), "string"),
    **dict.fromkeys(("prefixItems", "items", "additionalItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("contains", "uniqueItems", "unevaluatedItems"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "required"), "object"),
    **dict.fromkeys(("minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"), "object"),
    "divisibleBy": "number",
}
"""The one type that a keyword says anything about."""
_INEXACT = f"numbers must be within ±{MAX_EXACT}, and fractions must have at most {DIGITS} digits"
_MALFORMED = "its value is not valid for this keyword"


class Reader:
    """The keywords at `omitted` are left out, except where a subschema is negated, since that would allow less."""

    def __init__(self, root: Any, strict: bool, omitted: Container[Place]) -> None:
        self._document, self._strict, self._omitted = Document(root), strict, omitted
        self._depth = 0
        self.algebra = Algebra(self._apply)
        self.places: dict[Place, None] = {}
        """The keywords that were applied, in order."""

    def term(self, path: Path, negated: bool = False) -> Term:
        """A lone `$ref` gives the term of its target, so that all the uses of a definition share one rule."""
        for _ in range(MAX_DEPTH):
            node = follow(self._document.root, path)
            keywords = node.keys() & _RANKS.keys() if isinstance(node, dict) else None
            if isinstance(node, bool) or keywords == set():
                return NOTHING if node is False else ()
            if keywords != {"$ref"} or (path, "$ref") in self._omitted:
                break
            try:
                path = self._document.resolve(str(node["$ref"]), (path, "$ref"))
            except Unenforceable:
                break
        return (Subschema(path, negated),)

    def _apply(self, branches: list[Branch], subschema: Subschema) -> list[Branch]:
        path, negated = subschema
        node = follow(self._document.root, path)
        if not isinstance(node, dict):
            if not negated and (path, "schema") in self._omitted:
                return branches
            return _failed(branches, (path, "schema"), "a schema must be an object or a boolean")
        if branches is not EVERYTHING and not node.keys().isdisjoint(("unevaluatedItems", "unevaluatedProperties")):
            # These keywords must not see what the schemas around this one have evaluated.
            return self.algebra.intersect(branches, self._apply(EVERYTHING, subschema))
        self._depth += 1
        try:
            for keyword in sorted(node.keys() & _RANKS.keys(), key=_RANKS.__getitem__):
                place = path, keyword
                if self._depth > MAX_DEPTH:
                    raise TooComplex(f"it is nested over {MAX_DEPTH} deep")
                if not negated and place in self._omitted:
                    branches = self._without(branches, node, place)
                elif negated and self._is_optional(node, keyword):
                    kind = _KINDS.get(keyword)
                    branches = [replace(b, inexact=place) if kind in (None, b.kind) else b for b in branches]
                else:
                    if not negated:
                        self.places[place] = None
                    branches = self._keyword(branches, node, place, negated)
        finally:
            self._depth -= 1
        return branches

    def _is_optional(self, node: Schema, keyword: str) -> bool:
        """Whether some validators ignore the keyword here."""
        draft = self._document.draft
        beside_reference = draft < DRAFT_2019 and "$ref" in node and keyword != "$ref"
        return beside_reference or draft not in DRAFTS.get(keyword, (draft,)) or keyword.startswith("unevaluated")

    def _without(self, branches: list[Branch], node: Schema, place: Place) -> list[Branch]:
        """What can still be enforced of a keyword that is left out."""
        path, keyword = place
        if keyword == "oneOf" and isinstance(node[keyword], list) and (path, "anyOf") not in self._omitted:
            self.places[path, "anyOf"] = None
            return self._any_of(branches, self._terms(place, node[keyword], False))
        return branches

    def _keyword(self, branches: list[Branch], node: Schema, place: Place, negated: bool) -> list[Branch]:
        kind = _KINDS.get(place[1])
        if not branches or (kind and all(branch.kind != kind for branch in branches)):
            return branches
        if kind is None:
            return self._applicator(branches, node, place, negated)
        if place[1].startswith("unevaluated"):
            term = self.term((*place[0], place[1]))
            narrowed = [_unevaluated(each, term, place) if each.kind == kind else each for each in branches]
            return list(filter(self.algebra.is_possible, narrowed))
        try:
            read = {"array": self._array_fields, "object": self._object_fields}.get(kind, _scalar_fields)
            fields = _size_fields(node, place) or read(node, place, negated)
        except Unenforceable as error:
            fields = {"error": error}
        return self._narrow(branches, Branch(kind, **fields))

    def _narrow(self, branches: list[Branch], limit: Branch) -> list[Branch]:
        """Intersects those of the limit's kind with it, and keeps the others."""
        narrowed = (intersection(each, limit) if each.kind == limit.kind else each for each in branches)
        return [each for each in narrowed if each.kind != limit.kind or self.algebra.is_possible(each)]

    def _applicator(self, branches: list[Branch], node: Schema, place: Place, negated: bool) -> list[Branch]:
        """Applies a keyword that concerns values of every type."""
        algebra, (path, keyword) = self.algebra, place
        value, inside = node[keyword], (*path, keyword)
        match keyword, value:
            case "type", str() | list():
                nullable = node.get("nullable") is True and not self._strict
                return algebra.intersect(branches, self._types(value, place, negated) + EVERYTHING[:nullable])
            case "disallow", str() | list():
                return algebra.subtract(branches, self._types(value, place, not negated), place)
            case "format", str():
                return self._format(branches, ALIASES.get(value, value), place, negated)
            case ("const", _) | ("enum", list()):
                if any(isinstance(part, int | float) and not is_read_exactly(part) for part in _parts(value)):
                    return _failed(branches, place, _INEXACT)
                return algebra.intersect(constants(value if keyword == "enum" else [value]), branches)
            case "$ref" | "$dynamicRef" | "$recursiveRef", str():
                try:
                    target = self._document.resolve(value, place)
                except Unenforceable as error:
                    return [replace(branch, error=error) for branch in branches]
                return algebra.apply(branches, self.term(target, negated))
            case "extends", dict():
                return algebra.apply(branches, self.term(inside, negated))
            case "allOf" | "extends", list():
                return algebra.apply(branches, sum(self._terms(place, value, negated), ()))
            case "anyOf", list():
                return self._any_of(branches, self._terms(place, value, negated))
            case "oneOf", list():
                return self._one_of(branches, place, value, negated)
            case "not", dict() | bool():
                return algebra.subtract(branches, algebra.branches(self.term(inside, not negated)), place)
            case "if", dict() | bool():
                return self._if(branches, node, place, negated)
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                for key, needs in value.items():
                    branches = self._dependency(branches, key, needs, place, negated)
                return branches
            case "format", _:
                return branches
        return _failed(branches, place, _MALFORMED)

    def _terms(self, place: Place, parts: list[Any], negated: bool) -> list[Term]:
        return [self.term((*place[0], place[1], str(index)), negated) for index in range(len(parts))]

    def _types(self, value: str | list[Any], place: Place, negated: bool) -> list[Branch]:
        """Draft 3 also has `any`, and schemas among the names."""
        branches = []
        for index, name in enumerate([value] if isinstance(value, str) else value):
            if isinstance(name, dict):
                branches += self.algebra.branches(self.term((*place[0], place[1], str(index)), negated))
            elif name == "integer":
                branches.append(Branch("number", integer=True))
            elif isinstance(name, str) and name in ANY_OF_KIND:
                branches.append(ANY_OF_KIND[name])
            else:
                branches += EVERYTHING if name == "any" else _failed(EVERYTHING, place, f"{name!s:.40} is not a type")
        return branches

    def _format(self, branches: list[Branch], name: str, place: Place, negated: bool) -> list[Branch]:
        """Many validators check no format, so one that is negated excludes every value of its type."""
        if name in NUMBER_FORMATS and self._strict and not negated:
            low, high = NUMBER_FORMATS[name]
            return self._narrow(branches, Branch("number", low=(low, False), high=(high, True)))
        if name == "time" and self._document.draft == 3:
            name = "draft3-time"
        if name not in BUILT_IN and name not in PATTERNS:
            return branches
        limit = Branch("string", formats=(name,)) if name in BUILT_IN else Branch("string", patterns=(PATTERNS[name],))
        return self._narrow(branches, Branch("string", inexact=place) if negated else limit)

    def _any_of(self, branches: list[Branch], terms: list[Term]) -> list[Branch]:
        parts = [part for term in terms for part in self.algebra.apply(branches, term)]
        return self.algebra.union(parts)

    def _one_of(self, branches: list[Branch], place: Place, parts: list[Any], negated: bool) -> list[Branch]:
        algebra = self.algebra
        rivals = [
            (index, branch, algebra.tags(branch))
            for index, term in enumerate(self._terms(place, parts, not negated))
            for branch in algebra.branches(term)
        ]
        kept = []
        for index, term in enumerate(self._terms(place, parts, negated)):
            for branch in algebra.apply(branches, term):
                algebra.charge(len(rivals) // 32)
                tags = algebra.tags(branch)
                near = [
                    rival
                    for owner, rival, others in rivals
                    if owner != index
                    and (branch.values is None or rival.values is None or branch.values.keys() & rival.values.keys())
                    and not any(key in others and values.isdisjoint(others[key]) for key, values in tags.items())
                ]
                kept += algebra.subtract([branch], near, place)
        return algebra.union(kept)

    def _if(self, branches: list[Branch], node: Schema, place: Place, negated: bool) -> list[Branch]:
        algebra, path = self.algebra, place[0]
        then, otherwise = (self.term((*path, key), negated) if key in node else () for key in ("then", "else"))
        met = algebra.apply(algebra.apply(branches, self.term((*path, "if"), negated)), then)
        unmet = algebra.subtract(branches, algebra.branches(self.term((*path, "if"), not negated)), place)
        unmet = algebra.apply(unmet, otherwise)
        return algebra.union(met + unmet + [each for each in branches if not (then or otherwise)])

    def _dependency(self, branches: list[Branch], key: str, needs: Any, place: Place, negated: bool) -> list[Branch]:
        names = [needs] if isinstance(needs, str) else needs if isinstance(needs, list) else []
        objects = [branch for branch in branches if branch.kind == "object"]
        present = self._narrow(objects, Branch("object", required=(key, *(str(n) for n in names if n != key))))
        if not isinstance(needs, str | list):
            present = self.algebra.apply(present, self.term((*place[0], place[1], key), negated))
        return self.algebra.union(self._narrow(branches, Branch("object", properties={key: NOTHING})) + present)

    def _array_fields(self, node: Schema, place: Place, negated: bool) -> Schema:
        path, keyword = place
        value, inside = node[keyword], (*path, keyword)
        match keyword, value:
            case "prefixItems" | "items", list():
                return {"prefix": tuple(self._terms(place, value, negated)), "evaluated_items": len(value)}
            case "additionalItems", _ if not isinstance(node.get("items"), list):
                return {}
            case "items" | "additionalItems", dict() | bool():
                listed = node.get("items" if keyword == "additionalItems" else "prefixItems")
                start = len(listed) if isinstance(listed, list) else 0
                return {"prefix": ((),) * start, "items": self.term(inside, negated), "evaluated_items": math.inf}
            case "uniqueItems", bool():
                return {"unique": place if value else None}
            case "contains", dict() | bool():
                low, high = (
                    _count(node, (path, key)) if key in node else None for key in ("minContains", "maxContains")
                )
                counts = (1 if low is None else low), (math.inf if high is None else high)
                return {"contains": (Contains(self.term(inside, negated), place, 0, *counts),), "min_size": counts[0]}
        raise Unenforceable(place, _MALFORMED)

    def _object_fields(self, node: Schema, place: Place, negated: bool) -> Schema:
        path, keyword = place
        value, inside = node[keyword], (*path, keyword)
        match keyword, value:
            case "properties", dict():
                # Draft 3 marks a required property inside that property's own schema.
                required = [
                    key for key, each in value.items() if isinstance(each, dict) and each.get("required") is True
                ]
                properties = {key: self.term((*inside, key), negated) for key in value}
                return {"properties": properties, "declared": tuple(value), "required": tuple(required)}
            case "patternProperties", dict():
                members = tuple(Members(self.term((*inside, p), negated), place, _key_pattern(p, place)) for p in value)
                return {"members": members, "all_keys_evaluated": any(each.pattern is None for each in members)}
            case "additionalProperties", dict() | bool():
                sibling = path, "patternProperties"
                if not negated and sibling in self._omitted:
                    return {}
                patterns = [_key_pattern(pattern, sibling) for pattern in _keys(node.get(sibling[1]))]
                names, exceptions = frozenset(_keys(node.get("properties"))), tuple(filter(None, patterns))
                rest = Members(self.term(inside, negated), place, None, names, exceptions)
                return {} if None in patterns else {"members": (rest,), "all_keys_evaluated": True}
            case "required", bool():
                return {}
            case "required", list() if all(isinstance(name, str) for name in value):
                return {"required": tuple(dict.fromkeys(value))}
            case "propertyNames", dict() | bool():
                return {"names": ((self.term(inside, negated), place),)}
        raise Unenforceable(place, _MALFORMED)


def _size_fields(node: Schema, place: Place) -> Schema:
    if not place[1].startswith(("min", "max")) or place[1].endswith("imum"):
        return {}
    return {f"{place[1][:3]}_size": _count(node, place), "size_place": place}


def _scalar_fields(node: Schema, place: Place, negated: bool) -> Schema:
    keyword, value = place[1], node[place[1]]
    if keyword == "pattern":
        wanted, unwanted = _patterns(value, place, negated)
        return {"patterns": wanted, "except_patterns": tuple((each, place) for each in unwanted)}
    exclusive = keyword.startswith("exclusive")
    if exclusive and isinstance(value, bool):  # In draft 4 it modifies the plain bound.
        exclusive, value = value, node.get(keyword.removeprefix("exclusive").lower())
        if value is None:
            return {}
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise Unenforceable(place, _MALFORMED)
    if keyword.endswith("inimum") and value <= MAX_EXACT:
        return {"low": (max(value, -2.0 * MAX_EXACT), exclusive)}
    if keyword.endswith("aximum") and value >= -MAX_EXACT:
        return {"high": (min(value, 2.0 * MAX_EXACT), not exclusive)}
    if not keyword.endswith("imum") and 0 < value <= MAX_EXACT:
        return {"multiples": (value,)}
    raise Unenforceable(place, f"numbers must be within ±{MAX_EXACT}, and a divisor above 0")


def _unevaluated(branch: Branch, term: Term, place: Place) -> Branch:
    if branch.kind == "array" and branch.evaluated_items < math.inf:
        prefix = ((),) * int(branch.evaluated_items)
        return intersection(branch, Branch("array", prefix=prefix, items=term, evaluated_items=math.inf))
    if branch.kind == "object" and not branch.all_keys_evaluated:
        patterns = tuple(each.pattern for each in branch.members if each.pattern is not None)
        rest = Members(term, place, None, frozenset(branch.declared), patterns)
        return intersection(branch, Branch("object", members=(rest,), all_keys_evaluated=True))
    return branch


def _count(node: Schema, place: Place) -> int:
    value = node[place[1]]
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1:
        raise Unenforceable(place, _MALFORMED)
    return min(int(value), 2**31 - 1)


def _patterns(pattern: Any, place: Place, negated: bool = False) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not isinstance(pattern, str):
        raise Unenforceable(place, _MALFORMED)
    wanted, unwanted = translate(pattern, negated)
    for each in wanted + unwanted:
        if (error := string_error((each,))) and not is_unsatisfiable(error):
            raise Unenforceable(place, error)
        if error := length_error(each):
            raise Unenforceable(place, error)
    return wanted, unwanted


def _key_pattern(pattern: str, place: Place) -> str | None:
    """None if every key matches it."""
    (first, *others), unwanted = _patterns(pattern, place)
    if others or unwanted:
        raise Unenforceable(place, "look-ahead is not supported in the pattern of a key")
    return None if matches_everything(first) else first


def _keys(value: Any) -> list[str]:
    return list(value) if isinstance(value, dict) else []


def _failed(branches: list[Branch], place: Place, reason: str) -> list[Branch]:
    return [replace(branch, error=Unenforceable(place, reason)) for branch in branches]


def _parts(value: Any) -> Iterator[Any]:
    """A JSON value, and all the values within it."""
    yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(inner)
