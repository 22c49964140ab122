"""Finds the tokens that a sequence shares with earlier ones, so that each prefix runs only once."""

from bisect import bisect_left
from dataclasses import dataclass, field

from fastgrpo.engine.types import TokenIds


@dataclass
class PrefixTree:
    """Keeps sequences sorted, so that each shares its longest prefix with one of its neighbours.

    That compares whole tuples at a time, which is many times faster than an object for each token.
    """

    _sorted: list[TokenIds] = field(default_factory=list)
    _numbers: list[int] = field(default_factory=list)

    def add(self, ids: TokenIds) -> tuple[int, int]:
        """How many first tokens `ids` shares, and with which sequence, numbered as they came."""
        place = bisect_left(self._sorted, ids)
        around = slice(max(place - 1, 0), place + 1)
        lengths = (_common_length(ids, other) for other in self._sorted[around])
        best = max(zip(lengths, self._numbers[around], strict=True), default=(0, 0))
        self._numbers.insert(place, len(self._sorted))
        self._sorted.insert(place, ids)
        return best


def _common_length(one: TokenIds, other: TokenIds) -> int:
    """A binary search, in which each comparison of slices runs in C."""
    least = 0
    most = min(len(one), len(other))
    while least < most:
        middle = (least + most + 1) // 2
        if one[least:middle] == other[least:middle]:
            least = middle
        else:
            most = middle - 1
    return least
