"""Metrics, under TRL's names where it has them."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from fastgrpo.model.memory import used_bytes
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.losses import Tally
from fastgrpo.training.types import Attempt, Sample


class Metrics:
    """Weighted means of the values added since the last `pop`. NaN is left out."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, values: Mapping[str, float], weight: float = 1.0) -> None:
        for name, value in values.items():
            if not math.isnan(value):
                self._sums[name][0] += float(value) * weight
                self._sums[name][1] += weight

    def pop(self) -> dict[str, float]:
        means = {name: total / weight for name, (total, weight) in self._sums.items()}
        self._sums.clear()
        return means


class StepClock:
    """Where a step's time goes. It starts when it is made."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._sampling = self._rewards = 0.0

    def sampled(self, reward_seconds: float) -> None:
        self._rewards = reward_seconds
        self._sampling = max(time.perf_counter() - self._started - reward_seconds, 0.0)

    def metrics(self, step: Sequence[Sample], device: torch.device) -> dict[str, float]:
        whole = time.perf_counter() - self._started
        return {
            "step_time": whole,
            "time/sampling": self._sampling,
            "time/rewards": self._rewards,
            "time/update": whole - self._sampling - self._rewards,
            "tokens_per_second": sum(len(sample.completion_ids) for sample in step) / whole,
            "memory_gib": used_bytes(device) / 2**30,
        }


def length_metrics(attempts: Sequence[Attempt]) -> dict[str, float]:
    values = {"completions/clipped_ratio": fmean(attempt.truncated for attempt in attempts)}
    for name, lengths in (
        ("length", [attempt.scored for attempt in attempts]),
        ("terminated_length", [attempt.scored for attempt in attempts if not attempt.truncated] or [0]),
    ):
        values |= {
            f"completions/mean_{name}": fmean(lengths),
            f"completions/min_{name}": min(lengths),
            f"completions/max_{name}": max(lengths),
        }
    return values


def reward_metrics(rewards: Tensor, totals: Tensor, names: Sequence[str], group_size: int) -> dict[str, float]:
    values = {
        "reward": totals.nanmean().item(),
        "reward_std": nanstd(totals, 0).item(),
        "frac_reward_zero_std": (nanstd(totals.view(-1, group_size), 1).nan_to_num(0.0) < 1e-8).double().mean().item(),
    }
    for name, column in zip(names, rewards.T, strict=True):
        values |= {f"rewards/{name}/mean": column.nanmean().item(), f"rewards/{name}/std": nanstd(column, 0).item()}
    return values


def loss_metrics(step: Sequence[Sample], tallies: Sequence[Tally], args: GRPOConfig) -> dict[str, float]:
    """A sample that skipped the model is in no tally. It is never clipped, and has no entropy."""
    sums: dict[str, list[float]] = defaultdict(list)
    for tally in tallies:
        for name, column in tally.sums.items():
            sums[name] += column.tolist()

    values = {}
    if tokens := sum(sums["tokens"]):
        values["entropy"] = sum(sums["entropy"]) / tokens
        if args.beta:
            values["kl"] = sum(sums["kl"]) / tokens

    shares, means = {}, {}
    for side in ("low", "high"):
        shares[side] = [count / length for count, length in zip(sums[side], sums["tokens"], strict=True)]
        shares[side] += [0.0] * (len(step) - len(sums["tokens"]))
        by_token = sum(sums[side]) / max(1, sum(sample.scored for sample in step))
        means[side] = by_token if args.importance_sampling_level == "token" else fmean(shares[side])
    if args.loss_type == "cispo":
        values["cispo_clip_ratio"] = means["high"]
    elif args.loss_type != "sapo":
        values |= {
            "clip_ratio/low_mean": means["low"],
            "clip_ratio/high_mean": means["high"],
            "clip_ratio/region_mean": means["low"] + means["high"],
            "clip_ratio/low_min": min(shares["low"]),
            "clip_ratio/high_max": max(shares["high"]),
        }
    return values
