"""All of an Engine's pools, and the search of its cache across them."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runtime_host.spec import PAGE_TOKENS, Device, RecurrentSpace, StateSpace

from .pages import Boundary, Key, Page, PagePool, Scope
from .tails import Tail, TailPool, is_tail


class Found(NamedTuple):
    pages: list[Page]
    """Those that hold the overlap. The last may go on with other tokens."""
    overlap: int
    length: int
    """The most of the overlap that every space has."""
    boundary: Boundary | None


class Spaces:
    """The paged spaces share one numbering of pages. It also indexes the cache of a model that has only tails."""

    def __init__(self, device: Device, sizes: Mapping[StateSpace, int], pages: int, most_states: int) -> None:
        self.device = device
        self.paged = [space for space in sizes if not is_tail(space)]
        self.pool = PagePool(pages, self._drop)
        self.tails = [
            TailPool(device, space, size, self._drop_oldest) for space, size in sizes.items() if is_tail(space)
        ]
        self.states = 0
        self._most_states = most_states
        self._boundaries: OrderedDict[Boundary, None] = OrderedDict()

    @property
    def vacancies(self) -> float:
        """How many more States can be opened."""
        return self._most_states - self.states if self.tails else float("inf")

    def spare_drafts(self) -> float:
        """How many drafts a step can roll back. They take at most a quarter of a pool from the cache."""
        blobs = (pool.size for pool in self.tails if isinstance(pool.space, RecurrentSpace))
        return min((min(size - 2 * self.states, size // 4) for size in blobs), default=float("inf"))

    def find(self, tokens: Sequence[int], scope: Scope) -> Found:
        pages, overlap = self.pool.match(tokens, scope)
        if not self.tails:
            return Found(pages, overlap, overlap, None)
        for length in range(overlap, 0, -1):
            if boundary := self.boundary_at(length, tokens, pages, scope):
                return Found(pages, overlap, length, boundary)
        return Found(pages, overlap, 0, None)

    def boundary_at(self, length: int, tokens: Sequence[int], pages: Sequence[Page], scope: Scope) -> Boundary | None:
        whole = length // PAGE_TOKENS
        kept = (pages[whole - 1] if whole else self.pool.root).boundaries
        return kept.get((scope, tuple(tokens[whole * PAGE_TOKENS : length]))) if kept else None

    def keep(self, parent: Page | None, key: Key, tails: Sequence[Tail]) -> None:
        parent = parent or self.pool.root
        if key not in parent.boundaries:
            parent.boundaries[key] = Boundary(parent, key, [tail.share() for tail in tails])
        self.touch(parent.boundaries[key])

    def touch(self, boundary: Boundary) -> None:
        self._boundaries[boundary] = None
        self._boundaries.move_to_end(boundary)

    def forget(self, tokens: Sequence[int], scope: Scope) -> None:
        found = self.find(tokens, scope)
        if found.boundary and found.length == len(tokens):
            self._drop(found.boundary)
        self.pool.prune(found.pages, found.overlap)

    def copy(self, source: Page, target: Page) -> None:
        for space in self.paged:
            self.device.write_page(space, target.id, self.device.read_page(space, source.id))

    def _drop_oldest(self) -> None:
        self._drop(next(iter(self._boundaries)))

    def _drop(self, boundary: Boundary) -> None:
        del self._boundaries[boundary], boundary.parent.boundaries[boundary.key]
        for tail in boundary.tails:
            tail.close()
