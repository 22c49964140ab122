"""Corrects for the gap between the log-probs of the engine that sampled and those of the trainer.

The two run different kernels, so even on-policy rollouts come from a slightly different model. Each token's objective
is weighted by the bounded ratio of the two probabilities, as in TRL.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgrpo.training.config import GRPOConfig


@dataclass(frozen=True)
class Correction:
    weights: Tensor  # for each token
    gaps: Tensor  # the trainer's log-prob minus the engine's, for each token
    raw: Tensor  # the ratios, for each token or for each sequence
    bounded: Tensor

    @classmethod
    def of(cls, gaps: Tensor, owner: Tensor, sample_sums: Callable[[Tensor], Tensor], args: GRPOConfig) -> "Correction":
        """A token whose gap is NaN, since the engine gave no log-prob for it, has a ratio of 1."""
        level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
        known = gaps.nan_to_num(0.0)
        raw = (known if level == "token" else sample_sums(known)).exp()
        bounded = raw.clamp(args.vllm_importance_sampling_clip_min or 0.0, args.vllm_importance_sampling_clip_max)
        if treatment == "mask":
            bounded = raw.masked_fill(bounded != raw, 0.0)
        weights = bounded if level == "token" else bounded[owner]
        return cls(weights if args.vllm_importance_sampling_correction else torch.ones_like(gaps), gaps, raw, bounded)


def correction_metrics(parts: Sequence[Correction], args: GRPOConfig) -> dict[str, float]:
    """Over a step's micro-batches, under TRL's names."""
    if not parts:
        return {}
    gaps, raw, bounded = (torch.cat([getattr(part, name) for part in parts]) for name in ("gaps", "raw", "bounded"))
    values = {
        "sampling_logp_difference/mean": gaps.abs().nanmean(),
        "sampling_logp_difference/max": gaps.abs().nan_to_num(0.0).max(),
    }
    if args.vllm_importance_sampling_correction:
        values["frac_modified_importance_sampling_ratio"] = (bounded != raw).float().mean()
        for name, ratios in (("importance_sampling_ratio", bounded), ("raw_importance_sampling_ratio", raw)):
            values |= {f"{name}/min": ratios.min(), f"{name}/mean": ratios.mean(), f"{name}/max": ratios.max()}
    return dict(zip((f"sampling/{name}" for name in values), torch.stack([*values.values()]).tolist(), strict=True))
