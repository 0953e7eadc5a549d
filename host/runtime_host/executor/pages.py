"""The page pool, and the prefix cache that lives in it.

Cached pages form a tree, in which each page is keyed by its own tokens under the page before it. Keys are the tokens
themselves, so a match is never a collision. Siblings are kept sorted: the best partial match is then a neighbour.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from runtime_host.spec import PAGE_TOKENS, Encoding, Memory

from .tails import Tail


class Scope(NamedTuple):
    """A tree of its own. All that is computed from rounded state stays in that tainted tree."""

    namespace: str
    taint: Encoding


Key = tuple[Scope, tuple[int, ...]]
_KEY = attrgetter("key")


@dataclass(eq=False)
class Boundary:
    """Cached tails. It hangs under the last whole page before it, keyed by the tokens since."""

    parent: "Page"
    key: Key
    tails: Sequence[Tail]


@dataclass(slots=True, eq=False)
class Page:
    id: int
    holders: int = 1
    parent: "Page | None" = None
    """None unless it is in the cache."""
    key: Key = (Scope("", "lossless"), ())
    children: list["Page"] = field(default_factory=list)
    boundaries: dict[Key, Boundary] = field(default_factory=dict)
    drafted: int = 0
    """How many of its tokens a draft model has state for."""


class PagePool:
    """Whoever holds a cached page holds all before it, and lets go last page first: so the oldest is always a leaf."""

    def __init__(self, size: int, drop: Callable[[Boundary], None]) -> None:
        self._size, self._drop = size, drop
        self._untouched = 0
        self._freed: list[int] = []
        self.root = Page(-1)
        self._evictable: OrderedDict[Page, None] = OrderedDict()

    def memory(self) -> Memory:
        held = self._untouched - len(self._freed) - len(self._evictable)
        return Memory(held, len(self._evictable), self._size - held - len(self._evictable))

    @property
    def room(self) -> int:
        return self._size - self._untouched + len(self._freed) + len(self._evictable)

    def take(self) -> Page:
        """A private page. Used pages go first, so that memory is committed only as it is needed."""
        if not self._freed:
            if self._untouched < self._size:
                self._untouched += 1
                return Page(self._untouched - 1)
            self.evict_oldest()
        return Page(self._freed.pop())

    def evict_oldest(self) -> None:
        self._evict(next(iter(self._evictable)))

    def prune(self, pages: Sequence[Page], length: int) -> None:
        """Evict a match from its end, as far as nothing else needs it."""
        for index, page in reversed(list(enumerate(pages))):
            if page.holders or page.children or index * PAGE_TOKENS + len(page.key[1]) > length:
                return
            self._evict(page)

    def hold(self, page: Page) -> None:
        page.holders += 1
        self._evictable.pop(page, None)

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.holders -= 1
            if page.parent is None:
                self._freed.append(page.id)
            elif not page.holders:
                self._evictable[page] = None

    def match(self, tokens: Sequence[int], scope: Scope) -> tuple[list[Page], int]:
        """The longest cached prefix: its pages, of which the last may be only partly its own, and its length."""
        pages: list[Page] = []
        parent, length = self.root, 0
        while length < len(tokens):
            page, shared = _nearest(parent, (scope, tuple(tokens[length : length + PAGE_TOKENS])))
            if page is None:
                break
            pages.append(page)
            parent, length = page, length + shared
            if shared < PAGE_TOKENS:
                break
        return pages, length

    def publish(self, page: Page, parent: Page | None, key: Key) -> Page:
        """Cache a private page. Returns the page to hold from now on, which is another if that has the same state."""
        parent = parent or self.root
        nearest, shared = _nearest(parent, key)
        if nearest and shared == len(key[1]):
            self.hold(nearest)
            self.release([page])
            return nearest
        if nearest and shared == len(nearest.key[1]) and not nearest.holders:
            self._evict(nearest)
        page.parent, page.key = parent, key
        insort(parent.children, page, key=_KEY)
        return page

    def _evict(self, page: Page) -> None:
        assert page.parent is not None and not page.children
        siblings = page.parent.children
        del siblings[bisect_left(siblings, page.key, key=_KEY)], self._evictable[page]
        self._freed.append(page.id)
        for boundary in list(page.boundaries.values()):
            self._drop(boundary)


def _nearest(parent: Page, key: Key) -> tuple[Page | None, int]:
    """The child that shares the most leading tokens with `key`, and how many."""
    at = bisect_left(parent.children, key, key=_KEY)
    best, most = None, 0
    for page in reversed(parent.children[max(at - 1, 0) : at + 1]):
        if page.key == key:
            return page, len(key[1])
        if page.key[0] == key[0]:
            pairs = list(zip(page.key[1], key[1], strict=False))
            shared = next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
            if shared > most:
                best, most = page, shared
    return best, most
