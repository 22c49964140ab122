"""The processes of a run on several GPUs. All learn each other's results, or failure."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed
from transformers import set_seed

from fastgrpo.util.signals import Signals
from fastgrpo.util.text import printable

Item = TypeVar("Item")


class RankError(RuntimeError):
    """Another process of the run failed."""


@dataclass
class Ranks:
    index: int = 0
    count: int = 1
    signals: Signals = field(default_factory=Signals)
    _all_failed: bool = False

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def seed(self, seed: int, step: int) -> None:
        """A step's randomness follows from these alone, so resuming needs no generator's state."""
        set_seed(random.Random(f"{seed}/{step}/{self.index}").getrandbits(32))

    def share(self, items: Sequence[Item]) -> list[Item]:
        """This rank's items, when they are dealt out in turn."""
        return list(items[self.index :: self.count])

    def joined(self, shares: Sequence[Sequence[Item]]) -> list[Item]:
        """Every rank's `share`, back in order."""
        total = sum(map(len, shares))
        return [shares[place % self.count][place // self.count] for place in range(total)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, the others do at their next `gather`, or at its end."""
        self._all_failed = False
        try:
            yield
        except BaseException as error:
            if not self._all_failed:
                self._exchange((None, printable(f"{type(error).__name__}: {error}")))
                self._all_failed = True
            raise
        self.gather(None)

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value. Call it inside `together`."""
        # An exchange that a signal cuts short would leave the other ranks waiting.
        with self.signals.allowed(False):
            values = []
            for rank, (theirs, failure) in enumerate(self._exchange((value, None))):
                if failure:
                    self._all_failed = True
                    raise RankError(f"Rank {rank} stopped the run, with {failure}")
                values.append(theirs)
        return values

    def wait_after_failure(self) -> None:
        """A launcher kills every rank when one exits, so none may exit while the first saves."""
        if self._all_failed:
            self._all_failed = False
            self._exchange(None)

    def _exchange(self, value: object) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value)
        return values
