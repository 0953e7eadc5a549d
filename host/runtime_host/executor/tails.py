"""Rings and recurrent spaces, which hold only the tail end of a sequence.

Each has a pool of its own, sized so that every open sequence always fits. Cached boundaries use what is left. Pages are
shared by counting their holders, and one that is shared is copied or left behind before it is written to.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from typing import Self

from runtime_host.spec import PAGE_TOKENS, Device, Extent, KVSpace, StateSpace, pages_for


def is_tail(space: StateSpace) -> bool:
    return not isinstance(space, KVSpace) or space.window is not None


def least_pages(space: StateSpace, sequences: int, tick_rows: int) -> int:
    """The most that this many sequences can hold in the middle of a step, drafts of a recurrent space aside."""
    if isinstance(space, KVSpace):
        return sequences * (pages_for(space.window or 0) + 2) + pages_for(tick_rows) + 1
    return 2 * sequences


class TailPool:
    def __init__(self, device: Device, space: StateSpace, size: int, evict: Callable[[], None]) -> None:
        self.device, self.space, self.size, self._evict = device, space, size, evict
        self.holders: dict[int, int] = {}
        self._freed: list[int] = []

    def take(self) -> int:
        while len(self.holders) == self.size:
            self._evict()
        page = self._freed.pop() if self._freed else len(self.holders)
        self.holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                self._freed.append(page)

    def open(self, position: int = 0) -> "Tail":
        """A tail at this position, whose pages are yet to be written."""
        kind = Ring if isinstance(self.space, KVSpace) else Blob
        return kind(self, position, [self.take() for _ in kind.span(self.space, position)])


class Tail:
    """One sequence's part of one space. Between steps, it holds just the pages that `span` names."""

    def __init__(self, pool: TailPool, position: int, pages: list[int]) -> None:
        self.pool, self.position, self.pages = pool, position, pages

    @staticmethod
    def span(space: StateSpace, position: int) -> range:
        raise NotImplementedError

    def extent(self, start: int, sure: int, guessed: int) -> Extent:
        """For `sure` rows, which start at its position, and then rows that may be taken back."""
        raise NotImplementedError

    def settle(self, position: int) -> None:
        """Keep the rows up to here."""
        raise NotImplementedError

    def share(self) -> Self:
        self.pool.hold(self.pages)
        return type(self)(self.pool, self.position, list(self.pages))

    def close(self) -> None:
        self.pool.release(self.pages)


class Ring(Tail):
    @staticmethod
    def span(space: StateSpace, position: int) -> range:
        """The pages that the row at this position looks back on."""
        assert isinstance(space, KVSpace) and space.window
        return range(max(0, position + 1 - space.window) // PAGE_TOKENS, pages_for(position))

    def extent(self, start: int, sure: int, guessed: int) -> Extent:
        pool, pages, end = self.pool, self.pages, start + sure + guessed
        first = self.span(pool.space, self.position).start
        if start == self.position and start % PAGE_TOKENS and pool.holders[pages[-1]] > 1:
            shared, pages[-1] = pages[-1], pool.take()
            pool.device.write_page(pool.space, pages[-1], pool.device.read_page(pool.space, shared))
            pool.release([shared])
        pages += (pool.take() for _ in range(first + len(pages), pages_for(end)))
        return Extent([pages[0]] * first + pages, end)

    def settle(self, position: int) -> None:
        first, kept = self.span(self.pool.space, self.position).start, self.span(self.pool.space, position)
        self.pool.release(chain(self.pages[: kept.start - first], self.pages[kept.stop - first :]))
        self.position, self.pages = position, self.pages[kept.start - first : kept.stop - first]


class Blob(Tail):
    """In a step, page `i` holds the state `i` guessed rows past its position."""

    _left: Sequence[int] = ()

    @staticmethod
    def span(space: StateSpace, position: int) -> range:
        return range(1)

    def extent(self, start: int, sure: int, guessed: int) -> Extent:
        pool, pages, ahead = self.pool, self.pages, start - self.position
        source = pages[ahead]
        if sure and pool.holders[source] > 1:
            # It stays held until `settle`, so that no other lane of this step is given it to write to.
            self._left, pages[0] = [source], pool.take()
        self.position += sure
        pages += (pool.take() for _ in range(len(pages), ahead + guessed + 1))
        return Extent(
            [source, *repeat(pages[0], sure), *pages[ahead + 1 : ahead + guessed + 1]], start + sure + guessed
        )

    def settle(self, position: int) -> None:
        kept = self.pages.pop(position - self.position)
        self.close()
        self.position, self.pages, self._left = position, [kept], ()

    def close(self) -> None:
        self.pool.release(chain(self.pages, self._left))
