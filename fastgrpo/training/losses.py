"""The GRPO family of losses, on the flat scored tokens of a micro-batch.

Every loss type is a weighted sum over tokens, with weights that the whole step fixes beforehand. So the gradient
does not depend on how the step is cut into micro-batches, or on rows that are skipped because they add nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.correction import Correction
from fastgrpo.training.types import Logprobs, Sample, Scores


@dataclass(frozen=True)
class Tally:
    """What the metrics need of a micro-batch."""

    loss: Tensor
    sums: dict[str, Tensor]  # over each sample's tokens
    correction: Correction | None

    def on_the_host(self) -> "Tally":
        correction = self.correction and Correction(*(tensor.cpu() for tensor in vars(self.correction).values()))
        return Tally(self.loss.cpu(), {name: sums.cpu() for name, sums in self.sums.items()}, correction)


def policy_loss(
    scores: Scores, samples: Sequence[Sample], step: Sequence[Sample], args: GRPOConfig
) -> tuple[Tensor, Tally]:
    """The part of the loss of `step` that `samples` make up."""
    logprobs = scores.logprobs
    lengths = torch.tensor([sample.scored for sample in samples], device=logprobs.device)
    owner = torch.repeat_interleave(lengths, output_size=len(logprobs))
    advantages = logprobs.new_tensor([sample.advantage for sample in samples])[owner]

    def sample_sums(values: Tensor) -> Tensor:
        return logprobs.new_zeros(len(samples)).index_add(0, owner, values.float())

    def joined(parts: Iterable[Logprobs | None]) -> Tensor | None:
        values = [value for part in parts for value in part or ()]
        return logprobs.new_tensor(values) if values else None

    old = joined(sample.old_logprobs for sample in samples)
    old = logprobs.detach() if old is None else old
    log_ratio = logprobs - old
    ratio = (
        log_ratio if args.importance_sampling_level == "token" else (sample_sums(log_ratio) / lengths)[owner]
    ).exp()
    objective, low, high = _objective(ratio, advantages, logprobs, args)

    correction = None
    if (sampled := joined(sample.engine_logprobs for sample in samples)) is not None:
        correction = Correction.of(old - sampled, owner, sample_sums, args)
        objective = objective * correction.weights

    kl = torch.zeros_like(logprobs) if scores.exact_kl is None else scores.exact_kl
    if (reference := joined(sample.ref_logprobs for sample in samples)) is not None:
        gap = reference - logprobs
        kl = gap.expm1() - gap
        if args.use_bias_correction_kl:
            kl = kl * log_ratio.exp()

    loss = ((args.beta * kl - objective) * logprobs.new_tensor(_token_weights(samples, step, args))[owner]).sum()
    observed = {"entropy": scores.entropy, "kl": kl.detach(), "low": low, "high": high}
    sums = {name: sample_sums(values) for name, values in observed.items()}
    return loss, Tally(loss.detach(), sums | {"tokens": lengths}, correction)


def _objective(ratio: Tensor, advantages: Tensor, logprobs: Tensor, args: GRPOConfig) -> tuple[Tensor, Tensor, Tensor]:
    """What each token maximises, and where the ratio was clipped from below and from above."""
    upward = args.epsilon if args.epsilon_high is None else args.epsilon_high
    never = torch.zeros_like(ratio, dtype=torch.bool)
    if args.loss_type == "sapo":
        sharpness = torch.where(advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg)
        return torch.sigmoid(sharpness * (ratio - 1)) * 4 / sharpness * advantages, never, never
    if args.loss_type == "cispo":
        return ratio.detach().clamp(max=upward) * advantages * logprobs, never, (ratio > upward) & (advantages > 0)

    clipped = ratio.clamp(1 - args.epsilon, 1 + upward)
    if args.delta is not None:
        ratio = ratio.clamp(max=args.delta)
    objective = torch.minimum(ratio * advantages, clipped * advantages)
    return objective, (ratio < 1 - args.epsilon) & (advantages < 0), (ratio > 1 + upward) & (advantages > 0)


def _token_weights(samples: Sequence[Sample], step: Sequence[Sample], args: GRPOConfig) -> list[float]:
    """The weight of each token of each of `samples`, which are some of those in `step`."""
    if args.loss_type in ("grpo", "sapo"):
        return [1 / (len(step) * sample.scored) for sample in samples]
    if args.loss_type == "dr_grpo":
        assert args.max_completion_length is not None
        return [1 / (len(step) * args.max_completion_length)] * len(samples)
    return [1 / sum(sample.scored for sample in step)] * len(samples)
