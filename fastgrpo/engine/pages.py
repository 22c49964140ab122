"""Hands out the KV cache's pages, and finds those that already hold a prompt's first tokens.

A page holds one token. So a prefix of any length can be shared, and no page is ever copied or left
half full. This module deals only in page numbers, and holds no tensors.
"""

from collections import OrderedDict
from collections.abc import Sequence

# This page is never handed out. The dummy rows that fill a batch up to the size of a CUDA graph
# write to it.
SPARE_PAGE = 0

_Key = tuple[int, int]  # the page before a token, and that token


class PagePool:
    """Counts each page's users.

    A prompt that has no user left stays for a while, in case it is asked for again.
    """

    def __init__(self) -> None:
        self.limit = 1  # the most pages that the cache may grow to
        self._users = [1]  # by page
        self._free: list[int] = []
        self._page_by_key: dict[_Key, int] = {}
        self._key_by_page: dict[int, _Key] = {}
        # The pages that have a key but no user, in the order in which they will be evicted.
        self._idle: OrderedDict[int, None] = OrderedDict()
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
            page = self._page_by_key.get((pages[-1], token))
            if page is None:
                break
            pages.append(page)
        return pages[1:]

    def remember(self, ids: Sequence[int], pages: Sequence[int], start: int) -> None:
        """Let `match` find `ids` in `pages`. It finds the first `start` of them already."""
        for index in range(start, len(ids)):
            previous_page = pages[index - 1] if index else SPARE_PAGE
            key = (previous_page, ids[index])
            self._page_by_key[key] = pages[index]
            self._key_by_page[pages[index]] = key

    def forget(self) -> None:
        """From now on `match` finds none of the present pages. Their users keep them."""
        # They are sorted because neighbouring pages are read faster.
        self._free = sorted([*self._free, *self._idle], reverse=True)
        self._page_by_key = {}
        self._key_by_page = {}
        self._idle = OrderedDict()
        self._peak = 0

    def take(self, count: int) -> list[int]:
        """`count` pages for one user. There must be that many `available`."""
        missing = count - len(self._free)
        added = range(self.size, min(self.size + missing, self.limit))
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
        # Going backwards evicts a page only after the pages that follow it, whose keys name it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)
        # The cache's size would be a wrong bound. Earlier rollouts set it, and a resumed run must
        # share the same prefixes without them.
        while len(self._idle) > self._peak:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        key = self._key_by_page.pop(page)
        del self._page_by_key[key]
        self._free.append(page)
