"""Finds what a `$ref` points at, by JSON pointer, id or anchor. Nothing is ever fetched."""

import re
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urljoin

from ..keywords import Path, Place, Unenforceable, follow, steps_of

DRAFT_2019, DRAFT_2020 = 8, 9
_DATA = {"const", "enum", "default", "examples"}
_MAPS = {"properties", "patternProperties", "$defs", "definitions"}


class Document:
    def __init__(self, root: Any) -> None:
        self.root = root
        declared = str(root.get("$schema")) if isinstance(root, dict) else ""
        numbered = re.search("draft-0([3-7])", declared)
        self.draft = int(numbered[1]) if numbered else DRAFT_2019 if "2019-09" in declared else DRAFT_2020

    def resolve(self, reference: str, place: Place) -> Path:
        """A fragment is looked for in the nearest subschema that has an id, and failing that in those around it."""
        path, keyword = place
        address, _, fragment = reference.partition("#")
        if keyword != "$ref" and self._is_dynamic(keyword, fragment):
            raise Unenforceable(place, "its target depends on how it is reached")
        for base, scope in reversed(self._scopes(path)):
            with suppress(LookupError):
                uri = _join(base, address)
                if fragment[:1] not in ("", "/"):
                    return self._named[f"{uri}#{fragment}"][0]
                target = (self._named[uri][0] if address else scope) + steps_of(fragment)
                follow(self.root, target)
                return target
        raise Unenforceable(place, f"the schema has nothing at {reference[:200]}, and nothing is fetched")

    def _is_dynamic(self, keyword: str, fragment: str) -> bool:
        return len(self._named.get(f"{keyword} {fragment}", ())) > 1

    def _scopes(self, path: Path) -> list[tuple[str, Path]]:
        """The URI and path of each subschema around this one that has an id, from the root inwards."""
        scopes: list[tuple[str, Path]] = [("", ())]
        for length in range(len(path) + 1):
            if address := self._id(follow(self.root, path[:length])).partition("#")[0]:
                scopes.append((_join(scopes[-1][0], address), path[:length]))
        return scopes

    def _id(self, node: Any) -> str:
        if not isinstance(node, dict) or (self.draft < DRAFT_2019 and "$ref" in node and node is not self.root):
            return ""
        name = node.get("$id", node.get("id") if self.draft <= 4 or node is self.root else None)
        return name if isinstance(name, str) else ""

    @cached_property
    def _named(self) -> dict[str, list[Path]]:
        """Subschemas by URI. Dynamic anchors are also listed under the keyword that refers to them."""
        named: dict[str, list[Path]] = {}
        queue: deque[tuple[Any, Path, str]] = deque([(self.root, (), "")])
        while queue:
            node, path, base = queue.popleft()
            if isinstance(node, list):
                queue.extend((each, (*path, str(index)), base) for index, each in enumerate(node))
            elif isinstance(node, dict):
                address, _, fragment = self._id(node).partition("#")
                base = _join(base, address)
                anchors = [fragment, node.get("$anchor"), node.get("$dynamicAnchor")]
                names = [base] * bool(address) + [f"{base}#{anchor}" for anchor in anchors if anchor]
                names += [f"$dynamicRef {node['$dynamicAnchor']}"] if "$dynamicAnchor" in node else []
                names += ["$recursiveRef "] if node.get("$recursiveAnchor") is True else []
                for name in names:
                    named.setdefault(name, []).append(path)
                keys = node.keys() if path and path[-1] in _MAPS else [key for key in node if key not in _DATA]
                queue.extend((node[key], (*path, key), base) for key in keys)
        return named


def _join(base: str, address: str) -> str:
    with suppress(ValueError):
        return urljoin(base, address)
    return address
