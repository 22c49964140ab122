"""Means with 95% intervals, from one value for each prompt, since prompts are independent."""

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
        layout = ".1%" if share else ".3f"
        if signed:
            layout = f"+{layout}"
        if math.isnan(self.low):
            return f"{self.value:{layout}}"
        return f"{self.value:{layout}} [{self.low:{layout}}, {self.high:{layout}}]"


def mean(values: Tensor) -> Estimate:
    """The mean, with an interval from the bootstrap. NaN is left out."""
    values = values[~values.isnan()]
    if len(values) < 2:
        return Estimate(values.mean().item(), math.nan, math.nan)
    generator = torch.Generator().manual_seed(0)
    means = []
    for _ in range(_RESAMPLES):
        resampled = torch.randint(len(values), values.shape, generator=generator)
        means.append(values[resampled].mean())
    low, high = torch.stack(means).quantile(values.new_tensor([0.025, 0.975])).tolist()
    return Estimate(values.mean().item(), low, high)


def share(values: Tensor) -> Estimate:
    """Wilson's interval, for values from 0 to 1. It has a width even if no prompt passes."""
    values = values[~values.isnan()]
    value = values.mean().item()
    weight = _Z**2 / max(len(values), 1)
    centre = value + weight / 2
    reach = math.sqrt(weight * value * (1 - value) + weight**2 / 4)
    # At the two ends, rounding must not move the interval off the value.
    low = 0.0 if value == 0 else (centre - reach) / (1 + weight)
    high = 1.0 if value == 1 else (centre + reach) / (1 + weight)
    return Estimate(value, low, high)
