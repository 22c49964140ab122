"""An advantage for each turn, from the rewards that a game or an agent gave to single turns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fastgrpo.episodes.scored import ScoredGroup, trajectories_of
from fastgrpo.episodes.types import Trajectory


def views_from_each_turn(
    groups: Sequence[ScoredGroup], discount: float | None
) -> Iterator[Sequence[ScoredGroup]]:
    """The groups as each turn is judged. Without a discount, one view serves all turns."""
    if discount is None:
        yield groups
        return
    turns = max(trajectory.turns for trajectory in trajectories_of(groups))
    for turn in range(max(turns, 1)):
        yield [_seen_from_turn(group, turn, discount) for group in groups]


def _seen_from_turn(group: ScoredGroup, turn: int, discount: float) -> ScoredGroup:
    """The group with the rewards that count for that turn of each episode.

    Those of earlier turns are taken out, and those of later ones are discounted. A reward for the
    whole episode stays as it is.
    """
    changes = [_change(trajectory, turn, discount) for trajectory in group.trajectories]
    change = torch.tensor(changes, dtype=torch.float64)
    own = list(group.rewards_by_name)[-1]  # It comes last, and has the weight 1.
    by_name = {**group.rewards_by_name, own: _plus(group.rewards_by_name[own], change)}
    return replace(group, rewards=_plus(group.rewards, change), rewards_by_name=by_name)


def _change(trajectory: Trajectory, turn: int, discount: float) -> float:
    rewards: Sequence[float] = trajectory.interaction.turn_rewards if trajectory.interaction else ()
    to_come = sum(reward * discount**delay for delay, reward in enumerate(rewards[turn:]))
    return to_come - sum(rewards)


def _plus(rewards: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """What rounding leaves of a reward that was taken out must not look like a difference."""
    total = rewards + change
    return total.masked_fill(total.abs() <= 1e-12 * rewards.abs(), 0.0)
