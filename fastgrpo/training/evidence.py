"""Is a run learning anything? Three tests, each of which gives a number of standard errors.

If the rewards are noise, each number is small, whatever the model and the task.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from fastgrpo.episodes.scored import ScoredGroup

_DECAY = 0.98  # for each batch. A long memory finds a weak signal.
_CHANCE_COSINE = 0.1  # Until there are several, a cosine of this size proves little.
_BATCHES = 48  # over which the reward's trend is taken
_FEWEST_GROUPS = 6


@dataclass
class Agreement:
    """Whether each new batch's gradient points the way that the earlier ones did."""

    earlier: Tensor = field(default_factory=lambda: torch.zeros(()))  # their decaying sum
    cosines: float = 0.0  # the decaying sum of each gradient's cosine with `earlier`
    squares: float = 0.0  # the variance of that sum, if each sign were a coin's toss

    def add(self, gradient: Tensor, scale: Tensor) -> None:
        """`scale` is each weight's usual gradient. Dividing by it lets no few weights decide."""
        cosine = float(torch.cosine_similarity(gradient / scale, self.earlier / scale, dim=0))
        self.cosines = _DECAY * self.cosines + cosine
        self.squares = _DECAY**2 * self.squares + cosine**2
        self.earlier = _DECAY * self.earlier + gradient

    @property
    def z_score(self) -> float:
        return self.cosines / math.sqrt(self.squares + _CHANCE_COSINE**2)


@dataclass
class Trend:
    """Whether the reward is rising. A group counts once, since its rewards share a prompt."""

    batches: list[list[float]] = field(default_factory=list)  # the mean reward of each group

    def add(self, group_means: Sequence[float]) -> None:
        self.batches = [*self.batches, list(group_means)][-_BATCHES:]

    @property
    def z_score(self) -> float:
        """From the correlation of the rewards with time."""
        times = [time for time, batch in enumerate(self.batches) for _ in batch]
        rewards = [reward for batch in self.batches for reward in batch]
        if len(rewards) < _FEWEST_GROUPS:
            return 0.0
        return _correlation_score(times, rewards) or 0.0


@dataclass
class Pattern:
    """Whether the better completions of a group are longer or shorter, or more or less likely.

    A model can change either, so it has something to learn. This shows long before gradients agree.
    """

    sums: dict[str, float] = field(default_factory=dict)  # of the groups' scores, for each trait
    variances: dict[str, float] = field(default_factory=dict)  # of those sums, on noise

    def add(self, groups: Sequence[ScoredGroup]) -> None:
        for trait in self.sums:
            self.sums[trait] *= _DECAY
            self.variances[trait] *= _DECAY**2
        for group in groups:
            pairs = zip(group.trajectories, group.rewards.tolist(), strict=True)
            judged = [(each, reward) for each, reward in pairs if not math.isnan(reward)]
            rewards = [reward for _, reward in judged]
            self._add("length", [each.scored for each, _ in judged], rewards)
            self._add("logprob", [each.mean_logprob for each, _ in judged], rewards)

    def _add(self, trait: str, values: Sequence[float], rewards: Sequence[float]) -> None:
        score = _correlation_score(values, rewards)
        if score is not None:
            self.sums[trait] = self.sums.get(trait, 0.0) + score
            self.variances[trait] = self.variances.get(trait, 0.0) + 1

    @property
    def z_score(self) -> float:
        """For the trait that shows most, in either direction."""
        scores = [abs(self.sums[trait]) / math.sqrt(self.variances[trait]) for trait in self.sums]
        return max(scores, default=0.0)


def _correlation_score(first: Sequence[float], second: Sequence[float]) -> float | None:
    """The correlation, scaled so that its variance over all orders of `second` is 1.

    It is None if either has no spread.
    """
    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    correlation = sum(a * b for a, b in zip(_unit(first), _unit(second), strict=True))
    return correlation * math.sqrt(len(first) - 1)


def _unit(values: Sequence[float]) -> list[float]:
    """With a mean of 0 and a length of 1. Unlike a sum of squares, `hypot` cannot overflow."""
    mean = fmean(values)
    centred = [value - mean for value in values]
    length = math.hypot(*centred)
    return [value / length for value in centred]
