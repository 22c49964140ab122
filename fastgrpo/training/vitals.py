"""`Vitals`: what the training batches say of a run's health. It costs nothing, and proves nothing.

The reward of a few prompts swings with their luck, so a bad sign is only a reason for a test.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import NamedTuple

from fastgrpo.episodes.scored import ScoredGroup

_WINDOW = 16  # groups, or one batch if that has more
_FEWEST_GROUPS = 4
_SMALLEST_FALL = 0.25  # that counts, in standard deviations of one completion's reward
_SUSPICIOUS = 3.0  # standard errors below the peak
_DOUBTFUL = 1.5
_SURGE = 2.0  # times the length or the entropy of the last good weights
_SLUMP = 1 / 4
_SMALLEST_CHANGES = {"length": 8.0, "entropy": 0.3}  # tokens, and nats


class Signs(NamedTuple):
    """The means over one group."""

    reward: float
    length: float
    entropy: float  # minus the log-prob of a sampled token. It is 0 if that is not known.

    @classmethod
    def of(cls, group: ScoredGroup) -> "Signs":
        return cls(
            reward=group.rewards.nanmean().item(),
            length=fmean(each.scored for each in group.trajectories),
            entropy=-fmean(each.mean_logprob for each in group.trajectories),
        )


@dataclass
class Vitals:
    recent: list[Signs] = field(default_factory=list)  # oldest first
    peak: list[Signs] = field(default_factory=list)  # the window with the highest reward
    when_good: list[Signs] = field(default_factory=list)  # that of the last good weights
    batch_size: int = 1  # in groups
    spread: float = 0.0  # the widest standard deviation of one batch's rewards

    def __post_init__(self) -> None:
        """A checkpoint stores plain lists."""
        for window in (self.recent, self.peak, self.when_good):
            window[:] = [Signs(*signs) for signs in window]

    def add(self, groups: Sequence[ScoredGroup]) -> None:
        judged = [group for group in groups if not group.rewards.isnan().all()]
        if not judged:
            return
        rewards = [reward for group in judged for reward in group.rewards.tolist()]
        self.spread = max(self.spread, pstdev(filter(math.isfinite, rewards)))
        self.batch_size = len(judged)
        self.recent += map(Signs.of, judged)
        del self.recent[: -max(_WINDOW, self.batch_size)]
        is_a_fuller_window = len(self.peak) < _FEWEST_GROUPS
        if is_a_fuller_window or _mean(self.recent, "reward") > _mean(self.peak, "reward"):
            self.peak = list(self.recent)

    def note_good_weights(self) -> None:
        self.when_good = list(self.recent)

    def accept_the_present(self) -> None:
        """Call it when a test has found nothing wrong, so that the same signs ask for no other."""
        self.peak = list(self._latest)
        self.when_good = list(self._latest)
        self.recent = list(self._latest)

    def go_back(self) -> None:
        """The run has its last good weights again."""
        self.recent = list(self.when_good)
        self.peak = list(self.when_good)

    @property
    def smallest_fall(self) -> float:
        return _SMALLEST_FALL * self.spread

    @property
    def is_near_its_peak(self) -> bool:
        return not self._has_fallen(self.recent, standard_errors=0)

    @property
    def is_in_doubt(self) -> bool:
        """Whether the weights may be worse than earlier ones."""
        last_batch = self.recent[-self.batch_size :]
        windows = (self.recent, self._latest, last_batch)
        return self.is_suspicious or any(self._has_fallen(each, _DOUBTFUL) for each in windows)

    @property
    def is_suspicious(self) -> bool:
        if self._has_fallen(self.recent, _SUSPICIOUS):
            return True
        if self._has_fallen(self._latest, _SUSPICIOUS):
            return True
        return any(map(self._has_jumped, _SMALLEST_CHANGES))

    @property
    def _latest(self) -> list[Signs]:
        """The newer half of the window, which shows a sudden change sooner."""
        return self.recent[-max(_WINDOW // 2, self.batch_size) :]

    def _has_fallen(self, window: Sequence[Signs], standard_errors: float) -> bool:
        if not window or len(self.peak) < _FEWEST_GROUPS:
            return False
        fall = _mean(self.peak, "reward") - _mean(window, "reward")
        error = math.hypot(_standard_error(self.peak), _standard_error(window))
        return fall > max(standard_errors * error, self.smallest_fall)

    def _has_jumped(self, name: str) -> bool:
        if min(len(self.when_good), len(self._latest)) < _FEWEST_GROUPS:
            return False
        before = _mean(self.when_good, name)
        now = _mean(self._latest, name)
        is_large = abs(now - before) > _SMALLEST_CHANGES[name]
        return is_large and not _SLUMP * before <= now <= _SURGE * before


def _mean(window: Sequence[Signs], name: str) -> float:
    return fmean(getattr(signs, name) for signs in window)


def _standard_error(window: Sequence[Signs]) -> float:
    return pstdev(signs.reward for signs in window) / math.sqrt(len(window))
