"""The GRPO family of losses, on the flat scored tokens of a micro-batch.

Every loss type is a weighted sum over tokens, with weights that the whole step fixes beforehand. So the gradient
does not depend on how the step is cut into micro-batches, or on rows that are skipped because they add nothing. The one
exception is a mixture's balancing loss, which is no sum over tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo.episodes.rollout_func import is_corrected
from fastgrpo.episodes.types import Logprobs
from fastgrpo.policy.scoring import MicroBatch, Scores
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.types import Sample, check_shape

LossFunction = Callable[..., Tensor]
# What the metrics need of a micro-batch, by name. Each has a value for each sample, or for each token.
LossStats = dict[str, Tensor]


@dataclass
class PolicyLoss:
    args: GRPOConfig
    loss_func: LossFunction | None = None  # the user's own, in place of the clipped objective
    has_rollout_func: bool = False
    router_coefficient: float = 0.0

    def needs(self, sample: Sample) -> bool:
        """Whether a sample can have a gradient. If not, it skips the model."""
        counts_anyway = (
            self.args.beta or self.args.entropy_coef or self.router_coefficient or self.loss_func
        )
        return bool(sample.scored and (sample.advantage or counts_anyway))

    def __call__(
        self, scores: Scores, batch: MicroBatch[Sample], step: Sequence[Sample]
    ) -> tuple[Tensor, LossStats]:
        """The part of the loss of `step` that `batch` makes up."""
        args, logprobs, samples = self.args, scores.logprobs, batch.sequences
        lengths = torch.tensor([sample.scored for sample in samples], device=logprobs.device)
        owner = torch.repeat_interleave(lengths, output_size=len(logprobs))

        def sample_sums(values: Tensor) -> Tensor:
            return logprobs.new_zeros(len(samples)).index_add(0, owner, values.float())

        def joined(parts: Iterable[Logprobs | None]) -> Tensor | None:
            values = [value for part in parts for value in part or ()]
            return logprobs.new_tensor(values) if values else None

        old = joined(sample.old_logprobs for sample in samples)
        old = logprobs.detach() if old is None else old
        reference = joined(sample.ref_logprobs for sample in samples)
        log_ratio = logprobs - old
        if self.loss_func:
            objective, clipped = (
                -_own_loss(self.loss_func, samples, logprobs, old, reference),
                LossStats(),
            )
        else:
            by_token = args.importance_sampling_level == "token"
            ratio = (log_ratio if by_token else (sample_sums(log_ratio) / lengths)[owner]).exp()
            advantages = logprobs.new_tensor([sample.advantage for sample in samples])[owner]
            objective, clipped = _objective(ratio, advantages, logprobs, args)

        stats, correction = {"tokens": lengths}, torch.ones_like(logprobs)
        # The engine and the trainer run different kernels, so even on-policy samples come from a slightly different
        # model, and stale ones come from older weights. The bounded ratio of the two probabilities corrects for both.
        sampled = joined(sample.engine_logprobs for sample in samples)
        if sampled is not None and (is_corrected(args) or not self.has_rollout_func):
            level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
            gaps = (old - sampled).nan_to_num(
                0.0
            )  # A token for which the engine gave no log-prob has a ratio of 1.
            raw = (gaps if level == "token" else sample_sums(gaps)).exp()
            bounded = raw.clamp(
                args.vllm_importance_sampling_clip_min or 0.0,
                args.vllm_importance_sampling_clip_max,
            )
            if treatment == "mask":
                bounded = raw.masked_fill(bounded != raw, 0.0)
            if args.vllm_importance_sampling_correction:
                correction = bounded if level == "token" else bounded[owner]
            stats |= {"gaps": old - sampled, "raw_ratio": raw, "bounded_ratio": bounded}

        kl = torch.zeros_like(logprobs) if scores.exact_kl is None else scores.exact_kl
        if reference is not None:
            gap = reference - logprobs
            kl = gap.expm1() - gap
            if args.use_bias_correction_kl:
                kl = (
                    kl * log_ratio.exp() * (correction if args.max_staleness else 1)
                )  # TRL leaves the KL uncorrected.

        if args.off_policy_mask_threshold is not None:  # DeepSeek-V3.2's mask, on whole completions
            drift = (
                sample_sums(
                    ((old if sampled is None else sampled) - logprobs.detach()).nan_to_num(0.0)
                )
                / lengths
            )
            is_punished = logprobs.new_tensor([sample.advantage for sample in samples]) < 0
            objective = objective * ~(is_punished & (drift > args.off_policy_mask_threshold))[owner]
        entropy = scores.entropy
        if (uncertain := joined(sample.entropy_mask for sample in samples)) is not None:
            objective, entropy = objective * uncertain, entropy * uncertain

        weights = logprobs.new_tensor(_token_weights(samples, step, args))[owner]
        loss = ((args.beta * kl - objective * correction) * weights).sum()
        if args.entropy_coef:
            counted = sum(sum(sample.entropy_mask or sample.mask) for sample in step)
            loss = loss - args.entropy_coef * entropy.sum() / counted
        if scores.router_loss is not None:  # As in TRL, each micro-batch is balanced by itself.
            loss = loss + self.router_coefficient * scores.router_loss * len(samples) / len(step)
            stats["aux_loss"] = scores.router_loss.detach().expand(len(samples))
        observed = {"entropy": scores.entropy.detach(), "kl": kl.detach(), **clipped}
        return loss, stats | {name: sample_sums(x) for name, x in observed.items()} | {
            "loss": loss.detach()[None]
        }


def with_entropy_masks(
    step: Sequence[Sample], entropies: Sequence[Sequence[float]], share: float
) -> list[Sample]:
    """Marks the `share` of the step's tokens whose entropy is highest."""
    if not (values := [value for own in entropies for value in own]):
        return list(step)
    lowest = torch.tensor(values, dtype=torch.float64).quantile(1 - share).item()
    masks = (tuple(value >= lowest for value in own) for own in entropies)
    return [replace(sample, entropy_mask=mask) for sample, mask in zip(step, masks, strict=True)]


def _objective(
    ratio: Tensor, advantages: Tensor, logprobs: Tensor, args: GRPOConfig
) -> tuple[Tensor, LossStats]:
    """What each token maximises, and where its ratio was clipped from below and from above."""
    upward = args.epsilon if args.epsilon_high is None else args.epsilon_high
    if args.loss_type == "sapo":
        sharpness = torch.where(
            advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg
        )
        return torch.sigmoid(sharpness * (ratio - 1)) * 4 / sharpness * advantages, {}
    if args.loss_type == "cispo":
        return ratio.detach().clamp(max=upward) * advantages * logprobs, {
            "high": (ratio > upward) & (advantages > 0)
        }

    clipped = ratio.clamp(1 - args.epsilon, 1 + upward)
    if args.delta is not None:
        ratio = ratio.clamp(max=args.delta)
    low, high = (
        (ratio < 1 - args.epsilon) & (advantages < 0),
        (ratio > 1 + upward) & (advantages > 0),
    )
    return torch.minimum(ratio * advantages, clipped * advantages), {"low": low, "high": high}


def _own_loss(
    function: LossFunction,
    samples: Sequence[Sample],
    logprobs: Tensor,
    old: Tensor,
    reference: Tensor | None,
) -> Tensor:
    """The user's function sees padded rows, [completions, tokens], and its result is made flat again."""

    def padded(values: Tensor) -> Tensor:
        return pad_sequence(
            list(values.split([sample.scored for sample in samples])), batch_first=True
        )

    mask = padded(torch.ones_like(logprobs, dtype=torch.bool))
    result = function(
        logprobs=padded(logprobs),
        old_logprobs=padded(old),
        ref_logprobs=None if reference is None else padded(reference),
        advantages=logprobs.new_tensor([[sample.advantage] for sample in samples]),
        mask=mask,
    )
    check_shape("loss_func", result, "logprobs", mask)
    if logprobs.requires_grad and not result.requires_grad:
        raise ValueError(
            "loss_func's result has no gradient. Compute it from `logprobs`, and do not detach it."
        )
    return result[mask]


def _token_weights(
    samples: Sequence[Sample], step: Sequence[Sample], args: GRPOConfig
) -> list[float]:
    """For each of `samples`, which are some of those in `step`, the weight of each of its tokens."""
    if args.loss_type in ("grpo", "sapo"):
        return [1 / (len(step) * sample.scored) for sample in samples]
    if args.loss_type == "dr_grpo":
        assert args.max_completion_length is not None
        return [1 / (len(step) * args.max_completion_length)] * len(samples)
    return [1 / sum(sample.scored for sample in step)] * len(samples)
