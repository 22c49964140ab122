"""Hands out the KV cache's pages, and finds those that already hold a prompt's first tokens. It holds no tensors.

A page holds one token. So a prefix of any length can be shared, and no page is ever copied or left half full.
"""

from collections import OrderedDict
from collections.abc import Sequence

SPARE_PAGE = 0  # Never handed out. The dummy rows that fill a batch up to the size of a CUDA graph write to it.


class PagePool:
    """Counts each page's users. A prompt that has none left stays for a while, in case it is asked for again."""

    def __init__(self) -> None:
        self.limit = 1  # the most pages that the cache may grow to
        self._users = [1]  # by page
        self._free: list[int] = []
        self._known: dict[
            tuple[int, int], int
        ] = {}  # from the page before and a token, to that token's page
        self._keys: dict[int, tuple[int, int]] = {}  # the same, the other way round
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # known pages without a user, the next to go first
        self._peak = 0  # of the pages in use, since `forget`

    @property
    def size(self) -> int:
        """The pages that the cache must have. It grows only when none is free."""
        return len(self._users)

    @property
    def used(self) -> int:
        return self.size - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return self.limit - self.used

    def match(self, ids: Sequence[int]) -> list[int]:
        """The pages of the longest known prefix of `ids`."""
        pages = [SPARE_PAGE]
        for token in ids:
            if (page := self._known.get((pages[-1], token))) is None:
                break
            pages.append(page)
        return pages[1:]

    def remember(self, ids: Sequence[int], pages: Sequence[int], start: int) -> None:
        """Let `match` find `ids` in `pages`. It finds the first `start` of them already."""
        for index in range(start, len(ids)):
            key = (pages[index - 1] if index else SPARE_PAGE, ids[index])
            self._known[key], self._keys[pages[index]] = pages[index], key

    def forget(self) -> None:
        """From now on `match` finds none of the present pages. Those in use stay with their users."""
        self._free = sorted(
            [*self._free, *self._idle], reverse=True
        )  # Neighbouring pages are read faster.
        self._known, self._keys, self._idle, self._peak = {}, {}, OrderedDict(), 0

    def take(self, count: int) -> list[int]:
        """`count` pages for one user. There must be that many `available`."""
        added = range(self.size, min(self.size + count - len(self._free), self.limit))
        self._users += [0] * len(added)
        self._free += reversed(added)
        while len(self._free) < count:
            self._evict()
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        self._peak = max(self._peak, self.used)
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            if not self._users[page]:
                self._idle.pop(page, None)
            self._users[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a page is evicted only after the pages that follow it, whose keys name it.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page] and page in self._keys:
                self._idle[page] = None
            elif not self._users[page]:
                self._free.append(page)
        # The bound is not the cache's size, which earlier rollouts set: a resumed run must share the same prefixes.
        while len(self._idle) > self._peak:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._known[self._keys.pop(page)]
        self._free.append(page)
