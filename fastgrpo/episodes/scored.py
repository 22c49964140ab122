"""Trajectories with their rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgrpo.episodes.types import Trajectory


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
    notes: Sequence[
        Mapping[str, Any]
    ]  # for each trajectory, what reward functions gave to `log_extra`

    def resized(self, size: int) -> "ScoredGroup":
        """The first `size` trajectories. A smaller group repeats its own."""
        order = [place % len(self.trajectories) for place in range(size)]
        by_name = {name: rewards[order] for name, rewards in self.rewards_by_name.items()}
        trajectories, notes = [self.trajectories[i] for i in order], [self.notes[i] for i in order]
        return ScoredGroup(trajectories, self.rewards[order], by_name, notes)

    def joined(self, other: "ScoredGroup") -> "ScoredGroup":
        trajectories, rewards = (
            [*self.trajectories, *other.trajectories],
            torch.cat([self.rewards, other.rewards]),
        )
        by_name = {
            name: torch.cat([own, other.rewards_by_name[name]])
            for name, own in self.rewards_by_name.items()
        }
        return ScoredGroup(trajectories, rewards, by_name, [*self.notes, *other.notes])


def trajectories_of(groups: Sequence[ScoredGroup]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def stacked_rewards(groups: Sequence[ScoredGroup]) -> tuple[Tensor, dict[str, Tensor]]:
    """The total rewards and each function's own, all as [groups, completions]."""
    by_name = {
        name: torch.stack([g.rewards_by_name[name] for g in groups])
        for name in groups[0].rewards_by_name
    }
    return torch.stack([group.rewards for group in groups]), by_name


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over functions, from [completions, functions]. NaN where every function gave NaN."""
    return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)
