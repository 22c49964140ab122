"""Means with 95% intervals, from one value for each prompt, since a prompt's completions are not independent."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_Z = 1.96
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def shown(self, *, share: bool, signed: bool) -> str:
        layout = "+" * signed + (".1%" if share else ".3f")
        return f"{self.value:{layout}} [{self.low:{layout}}, {self.high:{layout}}]"


def mean(values: Tensor) -> Estimate:
    """The mean, with an interval from the bootstrap. NaN is left out."""
    values = values[~values.isnan()]
    if len(values) < 2:
        return Estimate(values.mean().item(), math.nan, math.nan)
    generator = torch.Generator().manual_seed(0)
    draws = (
        torch.randint(len(values), values.shape, generator=generator) for _ in range(_RESAMPLES)
    )
    means = torch.stack([values[draw].mean() for draw in draws])
    return Estimate(
        values.mean().item(), *means.quantile(means.new_tensor([0.025, 0.975])).tolist()
    )


def share(values: Tensor) -> Estimate:
    """Wilson's interval, for values from 0 to 1. Unlike the bootstrap's, it has a width when no prompt passes."""
    values = values[~values.isnan()]
    value, weight = values.mean().item(), _Z**2 / max(len(values), 1)
    centre, reach = value + weight / 2, math.sqrt(weight * value * (1 - value) + weight**2 / 4)
    low, high = (centre - reach) / (1 + weight), (centre + reach) / (1 + weight)
    return Estimate(
        value, 0.0 if value == 0 else low, 1.0 if value == 1 else high
    )  # exactly, whatever the rounding
