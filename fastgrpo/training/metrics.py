"""Metrics, under TRL's names where it has them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import torch

from fastgrpo.episodes.scored import Logged, ScoredGroup, stacked_rewards, trajectories_of
from fastgrpo.episodes.types import Trajectory
from fastgrpo.training.advantages import nanstd
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.losses import LossStats, PolicyLoss
from fastgrpo.training.types import Sample

# What `Trainer` and the optimizer's guard put in a log entry beside our metrics.
_ADDED_LATER = {
    "loss",
    "grad_norm",
    "learning_rate",
    "epoch",
    "step",
    "num_tokens",
    "skipped_steps",
    "runtime",
}


class Metrics:
    """Weighted means of the values added since the last `pop`. NaN is left out."""

    def __init__(self) -> None:
        # By the reward function that logged the value, which is None for the trainer, and by the value's name.
        self._sums: dict[tuple[str | None, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._users: dict[str, set[str | None]] = defaultdict(
            set, {name: {None} for name in _ADDED_LATER}
        )

    def add(
        self, values: Mapping[str, float], weight: float = 1.0, function: str | None = None
    ) -> None:
        for name, value in values.items():
            self._users[name].add(function)
            if not math.isnan(value):
                self._sums[function, name][0] += float(value) * weight
                self._sums[function, name][1] += weight

    def add_each(self, values: Iterable[Logged]) -> None:
        for function, name, value in values:
            self.add({name: value}, function=function)

    def pop(self) -> dict[str, float]:
        """If the trainer or another function uses the same name, a reward function's value is under FUNCTION/NAME."""
        means = {
            f"{function}/{name}" if function and len(self._users[name]) > 1 else name: total
            / weight
            for (function, name), (total, weight) in self._sums.items()
        }
        self._sums.clear()
        return means


def group_metrics(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    trajectories, (totals, by_name) = trajectories_of(groups), stacked_rewards(groups)
    values = {
        "completions/clipped_ratio": fmean(trajectory.truncated for trajectory in trajectories)
    }
    for name, lengths in (
        ("length", [each.scored for each in trajectories]),
        ("terminated_length", [each.scored for each in trajectories if not each.truncated] or [0]),
    ):
        summary = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)}
        values |= {f"completions/{kind}_{name}": value for kind, value in summary.items()}
    values |= {
        "reward": totals.nanmean().item(),
        "reward_std": nanstd(totals.flatten(), 0).item(),
        "frac_reward_zero_std": (nanstd(totals, 1).nan_to_num(0.0) < 1e-8).double().mean().item(),
    }
    for name, own in by_name.items():
        values |= {
            f"rewards/{name}/mean": own.nanmean().item(),
            f"rewards/{name}/std": nanstd(own.flatten(), 0).item(),
        }
    return values | _episode_metrics(trajectories)


def _episode_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    if not (interactions := [each.interaction for each in trajectories if each.interaction]):
        return {}
    values = {
        "episodes/turns": fmean(each.turns for each in trajectories),
        "episodes/errors": fmean(bool(each.errors) for each in interactions),
    }
    if calls := [each.tool_calls for each in interactions if each.tool_calls is not None]:
        values["tools/call_frequency"] = fmean(calls)
        values["tools/failure_frequency"] = sum(each.tool_failures for each in interactions) / max(
            sum(calls), 1
        )
    return values


def mean_rewards(group: ScoredGroup) -> dict[str, float]:
    """Under the names that `group_metrics` gives them."""
    named = {"reward": group.rewards} | {
        f"rewards/{name}/mean": own for name, own in group.rewards_by_name.items()
    }
    return {name: rewards.nanmean().item() for name, rewards in named.items()}


def nanmeans(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    metrics = Metrics()
    for record in records:
        metrics.add(record)
    return metrics.pop()


def merged(parts: Sequence[LossStats]) -> LossStats:
    """The statistics of several micro-batches as one, on the CPU."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.cat([part[name] for part in parts if name in part]).cpu() for name in names}


def loss_metrics(stats: LossStats, step: Sequence[Sample], loss: PolicyLoss) -> dict[str, float]:
    """A sample that skipped the model is not in `stats`. It counts as never clipped, and has no entropy."""
    args, sums = (
        loss.args,
        defaultdict(list, {name: column.tolist() for name, column in stats.items()}),
    )
    values = _sampling_metrics(stats, args) if "gaps" in stats else {}
    if tokens := sum(sums["tokens"]):
        values["entropy"] = sum(sums["entropy"]) / tokens
        if args.beta:
            values["kl"] = sum(sums["kl"]) / tokens
    if sums["aux_loss"]:
        values["aux_loss"] = fmean(sums["aux_loss"])
    if loss.loss_func or args.loss_type == "sapo":
        return values

    shares, means = {}, {}
    for side in ("low", "high"):
        shares[side] = [
            count / length for count, length in zip(sums[side], sums["tokens"], strict=False)
        ]
        shares[side] += [0.0] * (len(step) - len(shares[side]))
        by_token = sum(sums[side]) / max(1, sum(sample.scored for sample in step))
        means[side] = by_token if args.importance_sampling_level == "token" else fmean(shares[side])
    if args.loss_type == "cispo":
        return values | {"cispo_clip_ratio": means["high"]}
    return values | {
        "clip_ratio/low_mean": means["low"],
        "clip_ratio/high_mean": means["high"],
        "clip_ratio/region_mean": means["low"] + means["high"],
        "clip_ratio/low_min": min(shares["low"]),
        "clip_ratio/high_max": max(shares["high"]),
    }


def _sampling_metrics(stats: LossStats, args: GRPOConfig) -> dict[str, float]:
    """How far the engine's log-probs are from the trainer's."""
    gaps, raw, bounded = stats["gaps"].abs(), stats["raw_ratio"], stats["bounded_ratio"]
    name = "sampling_logp_difference"
    values = {f"{name}/mean": gaps.nanmean(), f"{name}/max": gaps.nan_to_num(0.0).max()}
    if args.max_staleness:
        values["drift"] = gaps.square().nanmean()
    if args.vllm_importance_sampling_correction:
        values["frac_modified_importance_sampling_ratio"] = (bounded != raw).float().mean()
        for name, ratios in (
            ("importance_sampling_ratio", bounded),
            ("raw_importance_sampling_ratio", raw),
        ):
            values |= {
                f"{name}/min": ratios.min(),
                f"{name}/mean": ratios.mean(),
                f"{name}/max": ratios.max(),
            }
    return {f"sampling/{name}": value.item() for name, value in values.items()}
