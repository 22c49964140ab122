"""Down-sampling (PODS, Xu et al. 2025): of each group, train only on the best and the worst."""

import math
from statistics import pstdev

from fastgrpo.episodes.scored import ScoredGroup


def most_varied(group: ScoredGroup, count: int) -> list[int]:
    """The `count` members whose rewards vary most, in their order.

    They are always some of the best with some of the worst, so only those sets are compared.
    """
    rewards = group.rewards.tolist()
    members = range(len(rewards))
    judged = [member for member in members if not math.isnan(rewards[member])]
    if len(judged) <= count:
        others = [member for member in members if member not in judged]
        return sorted([*judged, *others][:count])

    ranked = sorted(judged, key=rewards.__getitem__)
    choices = [ranked[:worst] + ranked[worst - count :] for worst in range(1, count)]
    return sorted(max(choices, key=lambda choice: pstdev(rewards[member] for member in choice)))


def only(group: ScoredGroup, members: list[int]) -> ScoredGroup:
    return ScoredGroup(
        trajectories=[group.trajectories[member] for member in members],
        rewards=group.rewards[members],
        rewards_by_name={name: own[members] for name, own in group.rewards_by_name.items()},
        notes=[group.notes[member] for member in members],
    )
