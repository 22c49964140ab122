"""The GRPO family of losses, and the warm start's, on the scored tokens of a micro-batch.

Every loss is a weighted sum over tokens, with weights that the whole step fixes beforehand. So the
gradient does not depend on how the step is cut into micro-batches, or on rows that are skipped
because they add nothing. The one exception is a mixture's balancing loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo.episodes.rollout_func import is_corrected
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.scoring import Lesson, Scores
from fastgrpo.policy.teacher import Teacher
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.settings.loss import LossSettings
from fastgrpo.training.advantages import check_shape
from fastgrpo.training.batch import Batch, Sample
from fastgrpo.training.learner import Scoring, Stats

LossFunction = Callable[..., Tensor]


class _Tokens:
    """A micro-batch's scored tokens in one flat row, with the values that their samples hold."""

    def __init__(self, samples: Sequence[Sample], logprobs: Tensor) -> None:
        self.samples = samples
        self.logprobs = logprobs
        self.lengths = torch.tensor([sample.scored for sample in samples], device=logprobs.device)
        # For each token, the place of its sample.
        self.owner = torch.repeat_interleave(self.lengths, output_size=len(logprobs))
        self.advantages = self.required("advantages")
        self.engine = self.optional("engine_logprobs")
        self.reference = self.optional("ref_logprobs")
        stored = self.optional("old_logprobs")
        self.old = logprobs.detach() if stored is None else stored
        self.log_ratio = logprobs - self.old  # of the policy now to the policy that sampled

    def optional(self, field: str) -> Tensor | None:
        values = [value for sample in self.samples for value in getattr(sample, field) or ()]
        return self.logprobs.new_tensor(values) if values else None

    def required(self, field: str) -> Tensor:
        values = self.optional(field)
        assert values is not None
        return values

    def sample_sums(self, values: Tensor) -> Tensor:
        sums = self.logprobs.new_zeros(len(self.samples))
        return sums.index_add(0, self.owner, values.float())

    def padded(self, values: Tensor) -> Tensor:
        """As [samples, tokens]."""
        rows = values.split([sample.scored for sample in self.samples])
        return pad_sequence(list(rows), batch_first=True)


@dataclass
class PolicyLoss:
    """It reads `settings` at each call, since a callback may change them during a run."""

    settings: TrainingSettings
    reference: Reference
    loss_func: LossFunction | None = None  # the user's own, in place of the clipped objective
    has_rollout_func: bool = False
    router_coefficient: float = 0.0
    teacher: Teacher | None = None

    @property
    def scoring(self) -> Scoring:
        has_exact_kl = self.settings.beta and self.settings.kl_estimator == "exact"
        lesson = None
        if self.teacher:
            lesson = Lesson(self.teacher.head, attrgetter("teacher_states"))
        return Scoring(
            temperature=self.settings.temperature,
            kl_to=self.reference if has_exact_kl else None,
            trains_entropy=bool(self.settings.entropy_coef),
            balances_experts=bool(self.router_coefficient),
            lesson=lesson,
        )

    def needs(self, sample: Sample) -> bool:
        if not sample.scored:
            return False
        other_terms = (self.settings.beta, self.settings.entropy_coef, self.router_coefficient)
        if self.teacher:
            return True
        return any(sample.advantages) or any(other_terms) or self.loss_func is not None

    def __call__(
        self, scores: Scores, samples: Sequence[Sample], step: Batch
    ) -> tuple[Tensor, Stats]:
        settings = self.settings
        tokens = _Tokens(samples, scores.logprobs)
        clipped: Stats = {}
        if self.loss_func:
            objective = -_own_loss(self.loss_func, tokens)
        else:
            objective, clipped = _objective(tokens, settings)
        correction, stats = self._engine_correction(tokens)
        kl = self._kl(tokens, scores.exact_kl, correction)

        if settings.off_policy_mask_threshold is not None:
            objective = objective * ~_is_off_policy(tokens, settings.off_policy_mask_threshold)
        entropy = scores.entropy
        entropy_mask = tokens.optional("entropy_mask")
        if entropy_mask is not None:
            objective = objective * entropy_mask
            entropy = entropy * entropy_mask

        token_losses = settings.beta * kl - objective * correction
        if scores.teacher_kl is not None:
            token_losses = token_losses + settings.teacher_weight * scores.teacher_kl
            stats["teacher_kl"] = tokens.sample_sums(scores.teacher_kl.detach())
            stats["taught"] = tokens.lengths.clamp(max=settings.teacher_tokens or len(kl))
        loss = (token_losses * tokens.required("weights")).sum()
        if settings.entropy_coef:
            counted = sum(sum(sample.entropy_mask or sample.mask) for sample in step.samples)
            loss = loss - settings.entropy_coef * entropy.sum() / counted
        if scores.router_loss is not None:  # As in TRL, each micro-batch is balanced by itself.
            balance = self.router_coefficient * scores.router_loss
            loss = loss + balance * len(samples) / len(step.samples)
            stats["aux_loss"] = scores.router_loss.detach().expand(len(samples))

        stats["tokens"] = tokens.lengths
        stats["entropy"] = tokens.sample_sums(scores.entropy.detach())
        stats["kl"] = tokens.sample_sums(kl.detach())
        for side, is_clipped in clipped.items():
            stats[side] = tokens.sample_sums(is_clipped)
        stats["loss"] = loss.detach()[None]
        return loss, stats

    def _engine_correction(self, tokens: _Tokens) -> tuple[Tensor, Stats]:
        """Each token's bounded ratio of the trainer's probability to the engine's.

        The two run different kernels, so even on-policy samples come from a slightly different
        model, and stale ones come from older weights. The ratio corrects for both.
        """
        settings = self.settings
        ones = torch.ones_like(tokens.logprobs)
        if tokens.engine is None or (self.has_rollout_func and not is_corrected(settings)):
            return ones, {}

        level, _, treatment = settings.vllm_importance_sampling_mode.partition("_")
        gaps = tokens.old - tokens.engine
        log_ratio = gaps.nan_to_num(0.0)  # A token without the engine's log-prob has a ratio of 1.
        if level == "sequence":
            log_ratio = tokens.sample_sums(log_ratio)
        raw = log_ratio.exp()
        lowest = settings.vllm_importance_sampling_clip_min or 0.0
        bounded = raw.clamp(lowest, settings.vllm_importance_sampling_clip_max)
        if treatment == "mask":
            bounded = raw.masked_fill(bounded != raw, 0.0)

        stats = {"gaps": gaps, "raw_ratio": raw, "bounded_ratio": bounded}
        if not settings.vllm_importance_sampling_correction:
            return ones, stats
        if level == "sequence":
            return bounded[tokens.owner], stats
        return bounded, stats

    def _kl(self, tokens: _Tokens, exact_kl: Tensor | None, correction: Tensor) -> Tensor:
        """Each token's KL to the reference: exact, or else the k3 estimate."""
        if tokens.reference is None:
            return torch.zeros_like(tokens.logprobs) if exact_kl is None else exact_kl
        gap = tokens.reference - tokens.logprobs
        kl = gap.expm1() - gap
        if self.settings.use_bias_correction_kl:
            kl = kl * tokens.log_ratio.exp()
            if self.settings.max_staleness:  # On-policy, TRL leaves the KL uncorrected.
                kl = kl * correction
        return kl


class SupervisedLoss:
    """The negative log-likelihood of the given tokens."""

    scoring = Scoring()

    def needs(self, sample: Sample) -> bool:
        return sample.scored > 0

    def __call__(
        self, scores: Scores, samples: Sequence[Sample], step: Batch
    ) -> tuple[Tensor, Stats]:
        tokens = _Tokens(samples, scores.logprobs)
        loss = -(tokens.logprobs * tokens.advantages * tokens.required("weights")).sum()
        return loss, {"loss": loss.detach()[None]}


def _objective(tokens: _Tokens, settings: LossSettings) -> tuple[Tensor, Stats]:
    """What each token maximises, and where its ratio was clipped from below and from above."""
    log_ratio = tokens.log_ratio
    if settings.importance_sampling_level == "sequence":
        log_ratio = (tokens.sample_sums(log_ratio) / tokens.lengths)[tokens.owner]
    ratio = log_ratio.exp()
    advantages = tokens.advantages
    upward = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high

    if settings.loss_type == "sapo":
        sharpness = torch.where(
            advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg
        )
        gate = torch.sigmoid(sharpness * (ratio - 1)) * 4 / sharpness
        return gate * advantages, {}
    if settings.loss_type == "cispo":
        capped = ratio.detach().clamp(max=upward)
        return capped * advantages * tokens.logprobs, {"high": (ratio > upward) & (advantages > 0)}

    clipped = ratio.clamp(1 - settings.epsilon, 1 + upward)
    if settings.delta is not None:
        ratio = ratio.clamp(max=settings.delta)
    low = (ratio < 1 - settings.epsilon) & (advantages < 0)
    high = (ratio > 1 + upward) & (advantages > 0)
    return torch.minimum(ratio * advantages, clipped * advantages), {"low": low, "high": high}


def _is_off_policy(tokens: _Tokens, threshold: float) -> Tensor:
    """DeepSeek-V3.2's mask: the punished tokens of completions that the policy has moved from."""
    sampled = tokens.old if tokens.engine is None else tokens.engine
    gaps = (sampled - tokens.logprobs.detach()).nan_to_num(0.0)
    drift = tokens.sample_sums(gaps) / tokens.lengths
    return (tokens.advantages < 0) & (drift > threshold)[tokens.owner]


def _own_loss(function: LossFunction, tokens: _Tokens) -> Tensor:
    """The user's function sees padded rows, and its result is made flat again."""
    mask = tokens.padded(torch.ones_like(tokens.logprobs, dtype=torch.bool))
    advantages = tokens.padded(tokens.advantages)
    if all(len(set(sample.advantages)) == 1 for sample in tokens.samples):
        advantages = advantages[:, :1].contiguous()
    result = function(
        logprobs=tokens.padded(tokens.logprobs),
        old_logprobs=tokens.padded(tokens.old),
        ref_logprobs=None if tokens.reference is None else tokens.padded(tokens.reference),
        advantages=advantages,
        mask=mask,
    )
    check_shape("loss_func", result, "logprobs", mask)
    if tokens.logprobs.requires_grad and not result.requires_grad:
        raise ValueError(
            "loss_func's result has no gradient. Compute it from `logprobs`, and do not detach it."
        )
    return result[mask]
