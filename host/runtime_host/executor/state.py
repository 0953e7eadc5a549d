"""The state of one run of tokens in every space. A lane, a lease and a sequence each own one."""

from collections.abc import Sequence

from runtime_host.spec import PAGE_TOKENS, Extent, Obstacle, Segment, StateError, pages_for

from .pages import Page, Scope
from .spaces import Spaces
from .tails import Tail


class State:
    """Its whole pages are in the cache, and so shared. A last page that is not full is its own, to write to."""

    def __init__(
        self,
        spaces: Spaces,
        scope: Scope,
        tokens: Sequence[int] = (),
        pages: Sequence[Page] = (),
        tails: Sequence[Tail] = (),
    ) -> None:
        """Share the state of `tokens`, which is at the start of `pages`."""
        whole, rest = divmod(len(tokens), PAGE_TOKENS)
        if spaces.vacancies < 1 or (rest and spaces.pool.room <= sum(not page.holders for page in pages[:whole])):
            raise StateError(Obstacle.NO_ROOM, "The pools have no room for another sequence.")
        spaces.states += 1
        self.spaces, self.scope, self.tokens = spaces, scope, list(tokens)
        self.position = len(tokens)
        """How many of the tokens have state."""
        self.tails = [tail.share() for tail in tails] if tokens else [pool.open() for pool in spaces.tails]
        """Empty if it is incomplete."""
        self.pages, self.table = list(pages[:whole]), [page.id for page in pages[:whole]]
        self._pool, self._names, self._published = spaces.pool, [space.name for space in spaces.paged], whole
        for page in self.pages:
            self._pool.hold(page)
        self.resize(len(tokens))
        if rest and self.table[-1] != pages[whole].id:  # Else taking a page evicted that very one.
            spaces.copy(pages[whole], self.pages[-1])

    @property
    def complete(self) -> bool:
        return len(self.tails) == len(self.spaces.tails)

    def fork(self) -> "State":
        return State(self.spaces, self.scope, self.tokens[: self.position], self.pages, self.tails)

    def resize(self, tokens: int) -> None:
        """Hold just the pages for this many tokens."""
        count = pages_for(tokens)
        while len(self.pages) < count:
            self.pages.append(self._pool.take())
            self.table.append(self.pages[-1].id)
        if len(self.pages) > count:
            self._pool.release(self.pages[count:])
            del self.pages[count:], self.table[count:]

    def extent(self, end: int) -> Extent:
        """In a paged space, for which it takes pages if need be."""
        if end > len(self.pages) * PAGE_TOKENS:
            self.resize(end)
        return Extent(self.table, end)

    def segment(self, start: int, sure: int, guessed: int = 0) -> Segment:
        """Rows that `settle` may keep or, after the first `sure`, take back."""
        extents = dict.fromkeys(self._names, self.extent(start + sure + guessed))
        for tail in self.tails:
            extents[tail.pool.space.name] = tail.extent(start, sure, guessed)
        return Segment(start, sure + guessed, extents)

    def settle(self, position: int) -> None:
        """Keep the rows up to here, and cache the pages that they have filled."""
        self.position = position
        for tail in self.tails:
            tail.settle(position)
        while self._published < position // PAGE_TOKENS:
            index = self._published
            self._swap(index, self._cache(index, self.pages[index]))
            self._published += 1

    def rewind(self) -> None:
        """Go back to its whole pages, which leaves it incomplete."""
        self.position = self._published * PAGE_TOKENS
        self.resize(self.position)
        self.replace_tails([])

    def replace_tails(self, tails: list[Tail]) -> None:
        for tail in self.tails:
            tail.close()
        self.tails = tails

    def keep_boundary(self) -> None:
        if self.tails and self.position:
            rest = tuple(self.tokens[self._published * PAGE_TOKENS : self.position])
            self.spaces.keep(
                self.pages[self._published - 1] if self._published else None, (self.scope, rest), self.tails
            )

    def publish(self) -> None:
        """Cache all of it, and stay open. Its last page is copied, so that it can go on writing."""
        self.keep_boundary()
        if self.position % PAGE_TOKENS:
            if not self._pool.room:
                raise StateError(Obstacle.NO_ROOM, "The pool has no page to spare.")
            self.spaces.copy(self.pages[self._published], copy := self._pool.take())
            self._pool.release([self._cache(self._published, copy)])

    def close(self, publish: bool = False) -> None:
        self.resize(self.position)
        if publish:
            self.keep_boundary()
            if self.position % PAGE_TOKENS:
                self._swap(-1, self._cache(self._published, self.pages[-1]))
        self._pool.release(self.pages)
        self.replace_tails([])
        self.spaces.states -= 1

    def _cache(self, index: int, page: Page) -> Page:
        tokens = self.tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, self.position)]
        return self._pool.publish(page, self.pages[index - 1] if index else None, (self.scope, tuple(tokens)))

    def _swap(self, index: int, page: Page) -> None:
        self.pages[index], self.table[index] = page, page.id
