"""The processes of a run. Each works on whole groups, and then all learn each other's results, or the failure."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed
from transformers import set_seed

from fastgrpo.text import printable
from fastgrpo.training.checkpoint.signals import Signals

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        """This rank's, when blocks of `size` are dealt out in turn."""
        return [item for place, item in enumerate(items) if place // size % self.count == self.index]

    def joined(self, shares: Sequence[Sequence[Item]], size: int = 1) -> list[Item]:
        """Every rank's `share`, back in order."""
        hands = [iter(share) for share in shares]
        return [next(hands[place // size % self.count]) for place in range(sum(map(len, shares)))]

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Each rank's result of `work`, which a signal may cut short. If it raises on one rank, this raises on all."""

        def interruptible() -> Result:
            with self.signals.allowed():
                return work()

        return self._exchange(interruptible)

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the first rank alone, to its end. All get its result, or its failure."""
        results: list[Any] = self._exchange(work if self.is_first else lambda: None)
        return results[0]

    def wait_after_failure(self) -> None:
        """A launcher kills every rank when one exits, so none may exit while the first is still saving."""
        if self._all_failed:
            self._all_failed = False
            self._swap(None)

    def _exchange(self, work: Callable[[], Result]) -> list[Result]:
        if self.count == 1:
            return [work()]
        self._all_failed = False
        try:
            result = work()
        except BaseException as error:
            self._swap((None, printable(f"{type(error).__name__}: {error}")))
            self._all_failed = True
            raise
        results, failures = zip(*self._swap((result, None)), strict=True)
        for rank, failure in enumerate(failures):
            if failure:
                self._all_failed = True
                raise RankError(f"Rank {rank} stopped the run, with {failure}")
        return list(results)

    def _swap(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(values, value)
        return values
