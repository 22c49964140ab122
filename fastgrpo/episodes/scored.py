"""Trajectories with their rewards. NaN stands for a reward of None."""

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
    """One prompt's trajectories and their rewards."""

    trajectories: Sequence[Trajectory]
    # For each trajectory, the weighted sum over the reward functions. NaN if one of them failed.
    rewards: Tensor
    rewards_by_name: Mapping[str, Tensor]  # each function's own
    notes: Sequence[Mapping[str, Any]]  # for each trajectory, what was given to `log_extra`

    @property
    def teaching_rewards(self) -> Tensor:
        """[completions, functions], with only NaN for a completion that is left out."""
        by_function = torch.stack(list(self.rewards_by_name.values()), 1)
        return by_function.masked_fill(self.rewards.isnan()[:, None], torch.nan)


def trajectories_of(groups: Sequence[ScoredGroup]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def stacked_rewards(groups: Sequence[ScoredGroup]) -> tuple[Tensor, dict[str, Tensor]]:
    """The total rewards and each function's own, all as [groups, completions]."""
    totals = torch.stack([group.rewards for group in groups])
    by_name = {}
    for name in groups[0].rewards_by_name:
        by_name[name] = torch.stack([group.rewards_by_name[name] for group in groups])
    return totals, by_name


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `rewards` [completions, functions]. NaN where every function gave NaN."""
    totals = (rewards * weights).nansum(1)
    return totals.masked_fill(rewards.isnan().all(1), torch.nan)
