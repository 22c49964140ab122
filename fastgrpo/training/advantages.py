"""From rewards to advantages. NaN means no reward: it is left out of every mean, and its advantage is 0."""

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from fastgrpo.episodes.scored import ScoredGroup, stacked_rewards, total_rewards, trajectories_of
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.types import Sample, check_shape

AdvantageFunction = Callable[..., Tensor]

_STD_OFFSET = 1e-4


def with_advantages(
    args: GRPOConfig,
    weights: Tensor,
    function: AdvantageFunction | None,
    groups: Sequence[ScoredGroup],
) -> list[Sample]:
    """A sample for each trajectory, group after group. `function` is the user's `advantage_func`."""
    if function is None:
        rewards = torch.stack([*stacked_rewards(groups)[1].values()], 2).flatten(0, 1)
        size, aggregation = len(groups[0].rewards), args.multi_objective_aggregation
        advantages = group_advantages(
            rewards, weights, size, scale=args.scale_rewards, aggregation=aggregation
        )
    else:
        advantages = _own_advantages(function, groups)
    samples = []
    for each, advantage in zip(trajectories_of(groups), advantages.tolist(), strict=True):
        mask = (
            (False,) * len(each.mask)
            if each.truncated and args.mask_truncated_completions
            else each.mask
        )
        logprobs = each.engine_logprobs and tuple(compress(each.engine_logprobs, mask))
        samples.append(Sample(each.prompt_ids, each.completion_ids, mask, advantage, logprobs))
    return samples


def _own_advantages(function: AdvantageFunction, groups: Sequence[ScoredGroup]) -> Tensor:
    rewards, by_name = stacked_rewards(groups)
    lengths = torch.tensor(
        [[trajectory.scored for trajectory in group.trajectories] for group in groups]
    )
    result = function(rewards=rewards, rewards_by_name=by_name, lengths=lengths)
    check_shape("advantage_func", result, "rewards", rewards)
    if result.isinf().any():
        raise ValueError(
            "advantage_func returned an infinite value. If it divides by a spread, add 1e-4 to that."
        )
    return result.flatten().double().nan_to_num(0.0)


def group_advantages(
    rewards: Tensor, weights: Tensor, group_size: int, *, scale: str, aggregation: str
) -> Tensor:
    """One advantage for each completion, from `rewards` [completions, functions] in which groups are consecutive."""
    if aggregation == "normalize_then_sum":
        grouped = rewards.unflatten(0, (-1, group_size))
        totals = total_rewards(
            (_centred(grouped) / (nanstd(grouped, 1) + _STD_OFFSET)).flatten(0, 1), weights
        )
        # Each group's mean is already 0, and so is the batch's.
        return (totals / (nanstd(totals, 0) + _STD_OFFSET)).nan_to_num(0.0)

    totals = total_rewards(rewards, weights).view(-1, group_size)
    advantages = _centred(totals)
    if scale != "none":
        advantages /= (
            nanstd(totals, 1) if scale == "group" else nanstd(totals.flatten(), 0)
        ) + _STD_OFFSET
    return advantages.flatten().nan_to_num(0.0)


def nanstd(values: Tensor, dim: int) -> Tensor:
    """The sample standard deviation, keeping `dim`. NaN with fewer than two values."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    deviations = values - values.nanmean(dim, keepdim=True)
    # Squares overflow from 1e154 on. Dividing by a power of two avoids that, and rounds nothing.
    unit = torch.exp2(
        deviations.nan_to_num(0.0).abs().amax(dim, keepdim=True).clamp(min=1).log2().floor()
    )
    squares = (deviations / unit).square().nansum(dim, keepdim=True)
    return (unit * (squares / (count - 1)).sqrt()).masked_fill(count < 2, torch.nan)


def _centred(grouped: Tensor) -> Tensor:
    """Subtracts the group's mean. Equal rewards give exactly 0, not a rounding error, so their rows are skipped."""
    centred = grouped - grouped.nanmean(1, keepdim=True)
    return centred.masked_fill(centred.abs() <= 1e-12 * grouped.abs(), 0.0)
