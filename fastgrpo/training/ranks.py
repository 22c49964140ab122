"""The processes of a run on several GPUs. Each works on whole groups, and all learn each other's results or failure."""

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
        """A step's randomness follows from these alone, so resuming exactly needs no generator's state."""
        set_seed(random.Random(f"{seed}/{step}/{self.index}").getrandbits(32))

    def share(self, items: Sequence[Item], size: int = 1) -> list[Item]:
        """This rank's items, when blocks of `size` are dealt out round-robin."""
        return [
            item for place, item in enumerate(items) if place // size % self.count == self.index
        ]

    def joined(self, shares: Sequence[Sequence[Item]], size: int = 1) -> list[Item]:
        """Every rank's `share`, back in order."""
        remaining = [iter(share) for share in shares]
        return [
            next(remaining[place // size % self.count]) for place in range(sum(map(len, shares)))
        ]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, the others raise too, at their next `gather` or at the block's end."""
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
        with self.signals.allowed(
            False
        ):  # An exchange that is cut short would leave the other ranks waiting.
            values, failures = zip(*self._exchange((value, None)), strict=True)
            for rank, failure in enumerate(failures):
                if failure:
                    self._all_failed = True
                    raise RankError(f"Rank {rank} stopped the run, with {failure}")
        return list(values)

    def wait_after_failure(self) -> None:
        """A launcher kills every rank when one exits, so none may exit while the first is still saving."""
        if self._all_failed:
            self._all_failed = False
            self._exchange(None)

    def _exchange(self, value: object) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value)
        return values
