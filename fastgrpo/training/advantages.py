"""From rewards to advantages. NaN means no reward: no mean counts it, and its advantage is 0."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastgrpo.episodes.scored import ScoredGroup, stacked_rewards, total_rewards
from fastgrpo.settings.rewards import RewardSettings

AdvantageFunction = Callable[..., Tensor]

_STD_OFFSET = 1e-4


def episode_advantages(
    groups: Sequence[ScoredGroup],
    settings: RewardSettings,
    reward_weights: Tensor,
    advantage_func: AdvantageFunction | None,
) -> list[float]:
    """One for each trajectory, group after group. `advantage_func` is the user's own."""
    if advantage_func is not None:
        return _own_advantages(advantage_func, groups).tolist()
    rewards = torch.stack([group.teaching_rewards for group in groups])
    advantages = group_advantages(
        rewards.flatten(0, 1),
        reward_weights,
        group_size=rewards.shape[1],
        scale=settings.scale_rewards,
        aggregation=settings.multi_objective_aggregation,
    )
    return advantages.tolist()


def _own_advantages(function: AdvantageFunction, groups: Sequence[ScoredGroup]) -> Tensor:
    rewards, by_name = stacked_rewards(groups)
    lengths = [[trajectory.scored for trajectory in group.trajectories] for group in groups]
    result = function(rewards=rewards, rewards_by_name=by_name, lengths=torch.tensor(lengths))
    check_shape("advantage_func", result, "rewards", rewards)
    if result.isinf().any():
        raise ValueError(
            "advantage_func returned an infinite value. "
            "If it divides by a spread, add 1e-4 to that."
        )
    return result.masked_fill(rewards.isnan(), 0).flatten().double().nan_to_num(0.0)


def group_advantages(
    rewards: Tensor, weights: Tensor, group_size: int, *, scale: str, aggregation: str
) -> Tensor:
    """One for each completion, from `rewards` [completions, functions], group after group."""
    if aggregation == "normalize_then_sum":
        grouped = rewards.unflatten(0, (-1, group_size))
        normalised = _centred(grouped) / (nanstd(grouped, 1) + _STD_OFFSET)
        totals = total_rewards(normalised.flatten(0, 1), weights)
        # Each group's mean is already 0, and so is the batch's.
        return (totals / (nanstd(totals, 0) + _STD_OFFSET)).nan_to_num(0.0)

    totals = total_rewards(rewards, weights).view(-1, group_size)
    advantages = _centred(totals)
    if scale == "group":
        advantages /= nanstd(totals, 1) + _STD_OFFSET
    elif scale == "batch":
        advantages /= nanstd(totals.flatten(), 0) + _STD_OFFSET
    return advantages.flatten().nan_to_num(0.0)


def nanstd(values: Tensor, dim: int) -> Tensor:
    """The sample standard deviation, keeping `dim`. NaN with fewer than two values."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    deviations = values - values.nanmean(dim, keepdim=True)
    # Squares overflow from 1e154 on. Dividing by a power of two avoids that, and rounds nothing.
    largest = deviations.nan_to_num(0.0).abs().amax(dim, keepdim=True)
    unit = torch.exp2(largest.clamp(min=1).log2().floor())
    squares = (deviations / unit).square().nansum(dim, keepdim=True)
    std = unit * (squares / (count - 1)).sqrt()
    return std.masked_fill(count < 2, torch.nan)


def _centred(grouped: Tensor) -> Tensor:
    """Subtracts the group's mean. Equal rewards give exactly 0, so that their rows are skipped."""
    centred = grouped - grouped.nanmean(1, keepdim=True)
    is_rounding_error = centred.abs() <= 1e-12 * grouped.abs()
    return centred.masked_fill(is_rounding_error, 0.0)


def check_shape(function: str, result: object, argument: str, like: Tensor) -> None:
    """A user's function must return one value for each value of its `argument`."""
    if not isinstance(result, Tensor):
        found = f"a {type(result).__name__}"
    elif result.shape != like.shape:
        found = f"the shape {tuple(result.shape)}"
    else:
        return
    raise ValueError(
        f"{function} returned {found}. "
        f"Return a tensor shaped like `{argument}`, {tuple(like.shape)}."
    )
