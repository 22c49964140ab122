"""The records that training makes from trajectories: Trajectory -> ScoredGroup -> Sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgrpo.episodes.types import Logprobs, Trajectory
from fastgrpo.model.packing import TokenSequence


class Logged(NamedTuple):
    """A number that a reward function gave to `log_metric`."""

    function: str
    name: str
    value: float


@dataclass(frozen=True)
class ScoredGroup:
    """One prompt's trajectories and their rewards. NaN stands for a reward of None."""

    trajectories: Sequence[Trajectory]
    rewards: Tensor  # for each trajectory, the weighted sum over the reward functions
    rewards_by_name: Mapping[str, Tensor]  # each function's own
    notes: Sequence[Mapping[str, Any]]  # for each trajectory, what reward functions gave to `log_extra`

    def resized(self, size: int) -> "ScoredGroup":
        """The first `size` trajectories. A smaller group repeats its own."""
        order = [place % len(self.trajectories) for place in range(size)]
        by_name = {name: rewards[order] for name, rewards in self.rewards_by_name.items()}
        trajectories, notes = [self.trajectories[i] for i in order], [self.notes[i] for i in order]
        return ScoredGroup(trajectories, self.rewards[order], by_name, notes)

    def joined(self, other: "ScoredGroup") -> "ScoredGroup":
        trajectories, rewards = [*self.trajectories, *other.trajectories], torch.cat([self.rewards, other.rewards])
        by_name = {name: torch.cat([own, other.rewards_by_name[name]]) for name, own in self.rewards_by_name.items()}
        return ScoredGroup(trajectories, rewards, by_name, [*self.notes, *other.notes])


@dataclass(frozen=True)
class Sample(TokenSequence):
    """A trajectory as the loss sees it, with log-probs of the scored tokens only. Checkpoints store these fields."""

    advantage: float
    engine_logprobs: Logprobs | None = None
    old_logprobs: Logprobs | None = None  # None while the policy is still the one that sampled it
    ref_logprobs: Logprobs | None = None
    entropy_mask: tuple[bool, ...] | None = None  # True on the tokens that `top_entropy_quantile` keeps in this step


def trajectories_of(groups: Sequence[ScoredGroup]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def stacked_rewards(groups: Sequence[ScoredGroup]) -> tuple[Tensor, dict[str, Tensor]]:
    """The total rewards and each function's own, all as [groups, completions]."""
    by_name = {name: torch.stack([g.rewards_by_name[name] for g in groups]) for name in groups[0].rewards_by_name}
    return torch.stack([group.rewards for group in groups]), by_name


def check_shape(function: str, result: object, argument: str, like: Tensor) -> None:
    """A user's function must return one value for each value of its `argument`."""
    if not isinstance(result, Tensor) or result.shape != like.shape:
        found = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise ValueError(f"{function} returned {found}. Return a tensor shaped like `{argument}`, {tuple(like.shape)}.")
