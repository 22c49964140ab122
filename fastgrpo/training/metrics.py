"""Metrics, under TRL's names where it has them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from torch import Tensor

from fastgrpo.episodes.scored import Logged, ScoredGroup, stacked_rewards, trajectories_of
from fastgrpo.episodes.types import Trajectory
from fastgrpo.runs.history import OWN_KEYS
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.batch import Batch
from fastgrpo.training.learner import Stats
from fastgrpo.training.losses import PolicyLoss

# What `Trainer` puts in a log entry beside our metrics.
_ADDED_LATER = {
    "loss",
    "grad_norm",
    "learning_rate",
    "epoch",
    "num_tokens",
    "skipped_steps",
    "runtime",
}


class Metrics:
    """Weighted means of the values added since the last `pop`. NaN is left out."""

    def __init__(self) -> None:
        # A key is the reward function that logged a value, or None for the trainer, and its name.
        self._totals: dict[tuple[str | None, str], float] = defaultdict(float)
        self._weights: dict[tuple[str | None, str], float] = defaultdict(float)
        self._users: dict[str, set[str | None]] = defaultdict(set)
        for name in (*_ADDED_LATER, *OWN_KEYS):
            self._users[name].add(None)

    def add(
        self, values: Mapping[str, float], weight: float = 1.0, function: str | None = None
    ) -> None:
        for name, value in values.items():
            self._users[name].add(function)
            if not math.isnan(value):
                self._totals[function, name] += float(value) * weight
                self._weights[function, name] += weight

    def add_each(self, values: Iterable[Logged]) -> None:
        for function, name, value in values:
            self.add({name: value}, function=function)

    def pop(self) -> dict[str, float]:
        """A reward function's value is under FUNCTION/NAME if anything else uses that name."""
        means = {}
        for (function, name), total in self._totals.items():
            is_shared = function and len(self._users[name]) > 1
            key = f"{function}/{name}" if is_shared else name
            means[key] = total / self._weights[function, name]
        self._totals.clear()
        self._weights.clear()
        return means


def group_metrics(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    trajectories = trajectories_of(groups)
    totals, by_name = stacked_rewards(groups)
    is_flat = nanstd(totals, 1).nan_to_num(0.0) < 1e-8
    values = _length_metrics(trajectories)
    values["reward"] = totals.nanmean().item()
    values["reward_std"] = nanstd(totals.flatten(), 0).item()
    values["frac_reward_zero_std"] = is_flat.double().mean().item()
    for name, own in by_name.items():
        values[f"rewards/{name}/mean"] = own.nanmean().item()
        values[f"rewards/{name}/std"] = nanstd(own.flatten(), 0).item()
    return values | _episode_metrics(trajectories)


def _length_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    values = {"completions/clipped_ratio": fmean(each.truncated for each in trajectories)}
    kinds = {
        "length": [each.scored for each in trajectories],
        "terminated_length": [each.scored for each in trajectories if not each.truncated] or [0],
    }
    for kind, lengths in kinds.items():
        values[f"completions/mean_{kind}"] = fmean(lengths)
        values[f"completions/min_{kind}"] = min(lengths)
        values[f"completions/max_{kind}"] = max(lengths)
    return values


def _episode_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    interactions = [each.interaction for each in trajectories if each.interaction]
    if not interactions:
        return {}
    values = {
        "episodes/turns": fmean(each.turns for each in trajectories),
        "episodes/errors": fmean(bool(each.errors) for each in interactions),
    }
    calls = [each.tool_calls for each in interactions if each.tool_calls is not None]
    if calls:
        failures = sum(each.tool_failures for each in interactions)
        values["tools/call_frequency"] = fmean(calls)
        values["tools/failure_frequency"] = failures / max(sum(calls), 1)
    return values


def mean_rewards(group: ScoredGroup) -> dict[str, float]:
    """Under the names that `group_metrics` gives them."""
    means = {"reward": group.rewards.nanmean().item()}
    for name, own in group.rewards_by_name.items():
        means[f"rewards/{name}/mean"] = own.nanmean().item()
    return means


def nanmeans(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    metrics = Metrics()
    for record in records:
        metrics.add(record)
    return metrics.pop()


def loss_metrics(stats: Stats, step: Batch, loss: PolicyLoss) -> dict[str, float]:
    """A sample that skipped the model is not in `stats`. It has no entropy, and is not clipped."""
    settings = loss.settings
    values: dict[str, float] = {}
    if "gaps" in stats:
        values |= _sampling_metrics(stats, settings)
    tokens = sum(_column(stats, "tokens"))
    if tokens:
        values["entropy"] = sum(_column(stats, "entropy")) / tokens
        if settings.beta:
            values["kl"] = sum(_column(stats, "kl")) / tokens
    if "teacher_kl" in stats:
        values["teacher_kl"] = sum(_column(stats, "teacher_kl")) / sum(_column(stats, "taught"))
    if "aux_loss" in stats:
        values["aux_loss"] = fmean(_column(stats, "aux_loss"))
    if not loss.loss_func and settings.loss_type != "sapo":
        values |= _clip_metrics(stats, step, settings)
    return values


def _column(stats: Stats, name: str) -> list[float]:
    return stats[name].tolist() if name in stats else []


def _clip_metrics(stats: Stats, step: Batch, settings: TrainingSettings) -> dict[str, float]:
    lengths = _column(stats, "tokens")
    shares = {}  # for each sample, of its tokens that were clipped
    means = {}
    for side in ("low", "high"):
        counts = _column(stats, side)
        shares[side] = [count / length for count, length in zip(counts, lengths, strict=False)]
        shares[side] += [0.0] * (len(step.samples) - len(counts))
        if settings.importance_sampling_level == "token":
            means[side] = sum(counts) / max(1, step.scored)
        else:
            means[side] = fmean(shares[side])
    if settings.loss_type == "cispo":
        return {"cispo_clip_ratio": means["high"]}
    return {
        "clip_ratio/low_mean": means["low"],
        "clip_ratio/high_mean": means["high"],
        "clip_ratio/region_mean": means["low"] + means["high"],
        "clip_ratio/low_min": min(shares["low"]),
        "clip_ratio/high_max": max(shares["high"]),
    }


def _sampling_metrics(stats: Stats, settings: TrainingSettings) -> dict[str, float]:
    """How far the engine's log-probs are from the trainer's."""
    gaps = stats["gaps"].abs()
    values = {
        "sampling_logp_difference/mean": gaps.nanmean(),
        "sampling_logp_difference/max": gaps.nan_to_num(0.0).max(),
    }
    if settings.max_staleness:
        values["drift"] = gaps.square().nanmean()
    if settings.vllm_importance_sampling_correction:
        raw = stats["raw_ratio"]
        bounded = stats["bounded_ratio"]
        values["frac_modified_importance_sampling_ratio"] = (bounded != raw).float().mean()
        values |= _summary("importance_sampling_ratio", bounded)
        values |= _summary("raw_importance_sampling_ratio", raw)
    return {f"sampling/{name}": value.item() for name, value in values.items()}


def _summary(name: str, values: Tensor) -> dict[str, Tensor]:
    return {f"{name}/min": values.min(), f"{name}/mean": values.mean(), f"{name}/max": values.max()}
