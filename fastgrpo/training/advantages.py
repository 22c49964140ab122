"""From rewards to advantages. NaN means no reward: it is left out of every mean, and its advantage is 0."""

import torch
from torch import Tensor

_STD_OFFSET = 1e-4


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over functions, from [completions, functions]. NaN where every function gave NaN."""
    return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)


def group_advantages(rewards: Tensor, weights: Tensor, group_size: int, *, scale: str, aggregation: str) -> Tensor:
    """One advantage for each completion, from `rewards` [completions, functions] in which groups are consecutive."""
    if aggregation == "normalize_then_sum":
        grouped = rewards.unflatten(0, (-1, group_size))
        totals = total_rewards((_centred(grouped) / (nanstd(grouped, 1) + _STD_OFFSET)).flatten(0, 1), weights)
        # Each group's mean is already 0, and so is the batch's.
        return (totals / (nanstd(totals, 0) + _STD_OFFSET)).nan_to_num(0.0)

    totals = total_rewards(rewards, weights).view(-1, group_size)
    advantages = _centred(totals)
    if scale != "none":
        advantages /= (nanstd(totals, 1) if scale == "group" else nanstd(totals.flatten(), 0)) + _STD_OFFSET
    return advantages.flatten().nan_to_num(0.0)


def nanstd(values: Tensor, dim: int) -> Tensor:
    """The sample standard deviation, keeping `dim`. NaN with fewer than two values."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / (count - 1)).sqrt().masked_fill(count < 2, torch.nan)


def _centred(grouped: Tensor) -> Tensor:
    """Minus the group's mean. Equal rewards give exactly 0, not a rounding error, so their rows are skipped."""
    centred = grouped - grouped.nanmean(1, keepdim=True)
    return centred.masked_fill(centred.abs() <= 1e-12 * grouped.abs(), 0.0)
