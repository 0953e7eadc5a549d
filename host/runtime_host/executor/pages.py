"""The page pool, and the prefix cache that lives in it.

Cached pages form a tree, in which each page is keyed by its own tokens under the page before it. Keys are the tokens
themselves, so a match is never a collision. Siblings are kept sorted: the best partial match is then a neighbour.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from runtime_host.spec import PAGE_TOKENS, Memory

Key = tuple[str, tuple[int, ...]]
_KEY = attrgetter("key")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True, eq=False)
class Page:
    id: int
    holders: int = 1
    parent: "Page | None" = None
    """None unless it is in the cache."""
    key: Key = ("", ())
    children: list["Page"] = field(default_factory=list)
    drafted: int = 0
    """How many of its tokens a draft model has state for."""


class PagePool:
    """Whoever holds a cached page holds all before it, and lets go last page first: so the oldest is always a leaf."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._untouched = 0
        self._freed: list[int] = []
        self._root = Page(-1)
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
            self._evict(next(iter(self._evictable)))
        return Page(self._freed.pop())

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

    def match(self, tokens: Sequence[int], namespace: str) -> tuple[list[Page], int]:
        """The longest cached prefix: its pages, of which the last may be only partly its own, and its length."""
        pages: list[Page] = []
        parent, length = self._root, 0
        while length < len(tokens):
            page, shared = _nearest(parent, (namespace, tuple(tokens[length : length + PAGE_TOKENS])))
            if page is None:
                break
            pages.append(page)
            parent, length = page, length + shared
            if shared < PAGE_TOKENS:
                break
        return pages, length

    def publish(self, page: Page, parent: Page | None, tokens: Sequence[int], namespace: str) -> Page:
        """Cache a private page. Returns the page to hold from now on, which is another if that has the same state."""
        parent, key = parent or self._root, (namespace, tuple(tokens))
        nearest, shared = _nearest(parent, key)
        if nearest and shared == len(tokens):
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
