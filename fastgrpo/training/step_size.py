"""`StepSize` chooses the learning rate of each step. docs/learning-rate.md explains the rule."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.training.batch import Batch
from fastgrpo.training.evidence import Agreement, Pattern, Trend
from fastgrpo.training.snapshot import trained_weights

ADAPTER_CEILING = 1.2e-3
WHOLE_MODEL_CEILING = 5e-5
MAX_MOVE = 4.0  # nats, by which one step may change the log-prob of a completion

# The confidence is the highest of four: its floor, and the three below.
_FLOOR = 0.04
# Progress: between these standard errors of agreement and trend, it rises from 0 to 1.
_PROGRESS = (1.5, 3.0)
# A pattern in the rewards shows only that there is something to learn, and earns less.
_PATTERN = (2.0, 3.0)
_PATTERN_CONFIDENCE = 0.4
# Progress shows only once the policy moves, so a run begins with a confidence that fades.
_FADING = 0.93
TRIAL_BATCHES = 16  # that have a gradient. By then one kind of evidence must have reached:
_PROGRESS_TO_PASS = 2.4
_PATTERN_TO_PASS = 2.8

_FORGETTING = 0.7  # of the sensitivity, at each step. It rises at once.
_GENTLER = 1 / 3  # after each collapse
_WEIGHTS_WATCHED = 2**16
_NUMBERS = (
    "rate",
    "confidence",
    "move",
    "_gentleness",
    "_first_confidence",
    "_batches",
    "_has_passed",
    "_steps",
    "_sensitivity",
)


class StepSize:
    """It follows Adam on a sample of the weights, so it never reads the optimizer's own state."""

    def __init__(self, args: TrainingArguments, *, has_adapter: bool) -> None:
        self._ceiling = ADAPTER_CEILING if has_adapter else WHOLE_MODEL_CEILING
        self._args = args
        self._gentleness = 1.0
        self._first_confidence = 1.0
        self._agreement = Agreement()
        self._pattern = Pattern()
        self._start_again()

    def _start_again(self) -> None:
        """The optimizer has no state."""
        self.rate = 0.0
        self.confidence = 0.0  # that the run is learning, from 0 to 1
        self.move = 0.0  # how far the step is expected to move the policy, in nats
        self._batches = 0
        self._has_passed = False
        self._steps = 0
        self._sensitivity = 0.0  # the move at a rate of 1
        self._momentum = torch.zeros(())
        self._squares = torch.zeros(())
        self._trend = Trend()

    @property
    def has_passed_its_trial(self) -> bool | None:
        """Whether the bold first steps have shown that the run learns. None is too early to say."""
        if self._has_passed:
            return True
        return False if self._batches >= TRIAL_BATCHES else None

    def wait_for_evidence(self) -> None:
        """Call it when the first steps have been taken back. What they showed still counts."""
        self._first_confidence = 0.0
        self._start_again()

    def go_more_gently(self) -> None:
        """Call it when the run has gone back from a collapse."""
        self._gentleness *= _GENTLER
        self._agreement = Agreement()
        self._start_again()

    def note_hints(self) -> None:
        """A worked solution is no noise, so steps that learned from one are never taken back."""
        self._has_passed = True

    def note_rewards(self, groups: Sequence[ScoredGroup]) -> None:
        means = [group.rewards.nanmean().item() for group in groups]
        self._trend.add([mean for mean in means if not math.isnan(mean)])
        self._pattern.add(groups)

    def choose(
        self, model: nn.Module, step: Batch, *, loss_scale: float, is_new: bool, pull: float = 0.0
    ) -> None:
        """Sets `rate` from the model's finite gradient. `is_new` is False for reused completions.

        `pull` is from `pull_of_a_teacher`.
        """
        gradient, stride = _sampled_gradient(model)
        gradient = gradient / loss_scale
        if not gradient.any():  # The momentum goes on, at the rate that it had.
            self.move = math.nan
            return
        clipped = self._clipped(gradient, stride)
        direction, scale = self._follow_adam(clipped)
        if is_new:  # A batch agrees with itself, whatever its rewards mean.
            self._agreement.add(clipped, scale)
            self._batches += 1

        # The loss is a weighted sum of log-probs, so its fall says how far those move.
        fall = stride * float(gradient @ direction)
        sensitivity = abs(fall) / _weight_of_the_logprobs(step, pull)
        self._sensitivity = max(sensitivity, _FORGETTING * self._sensitivity)

        self._weigh_the_evidence(has_teacher=pull > 0)
        rate = self._ceiling * self.confidence
        allowed = MAX_MOVE * math.sqrt(self.confidence)
        if rate * self._sensitivity > allowed:
            rate = allowed / self._sensitivity
        self.rate = rate * self._gentleness
        self.move = self.rate * sensitivity

    def _weigh_the_evidence(self, *, has_teacher: bool) -> None:
        # The reward may fall because the prompts get harder, so a fall is no evidence against.
        progress = (self._agreement.z_score + max(self._trend.z_score, 0)) / math.sqrt(2)
        # That a teacher has something to teach needs no test.
        pattern = math.inf if has_teacher else self._pattern.z_score
        self._has_passed |= progress >= _PROGRESS_TO_PASS or pattern >= _PATTERN_TO_PASS
        self.confidence = max(
            _FLOOR,
            _ramp(progress, *_PROGRESS),
            _ramp(pattern, *_PATTERN) * _PATTERN_CONFIDENCE,
            self._first_confidence * _FADING ** max(self._batches - 1, 0),
        )

    def _clipped(self, gradient: Tensor, stride: int) -> Tensor:
        norm = math.sqrt(stride) * float(gradient.norm())
        limit = self._args.max_grad_norm or math.inf
        return gradient * min(1.0, limit / norm)

    def _follow_adam(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Adam's step at a rate of 1, and the divisor in it."""
        beta1 = self._args.adam_beta1
        beta2 = self._args.adam_beta2
        self._steps += 1
        self._momentum = beta1 * self._momentum + (1 - beta1) * gradient
        self._squares = beta2 * self._squares + (1 - beta2) * gradient.square()
        momentum = self._momentum / (1 - beta1**self._steps)
        squares = self._squares / (1 - beta2**self._steps)
        scale = squares.sqrt() + self._args.adam_epsilon
        return momentum / scale, scale

    def state_dict(self) -> dict[str, Any]:
        return {
            "numbers": {name: getattr(self, name) for name in _NUMBERS},
            "momentum": self._momentum,
            "squares": self._squares,
            "agreement": vars(self._agreement),
            "trend": vars(self._trend),
            "pattern": vars(self._pattern),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _NUMBERS:
            setattr(self, name, state["numbers"][name])
        self._momentum = state["momentum"]
        self._squares = state["squares"]
        self._agreement = Agreement(**state["agreement"])
        self._trend = Trend(**state["trend"])
        self._pattern = Pattern(**state["pattern"])


def _ramp(value: float, low: float, high: float) -> float:
    """0 up to `low`, and 1 from `high` on."""
    return min(max((value - low) / (high - low), 0.0), 1.0)


def _sampled_gradient(model: nn.Module) -> tuple[Tensor, int]:
    """The gradient of one trained weight in every `stride`, on the CPU, and that stride."""
    trained = trained_weights(model)
    stride = max(sum(weight.numel() for weight in trained) // _WEIGHTS_WATCHED, 1)
    while math.gcd(stride, 2 * 3 * 5 * 7) > 1:  # It would take only some columns of a matrix.
        stride += 1
    parts = []
    for weight in trained:
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        parts.append(gradient.flatten()[::stride])
    return torch.cat(parts).cpu().double(), stride


def pull_of_a_teacher(kl: float, weight: float) -> float:
    """The usual size of the advantage that a teacher in effect gives a token.

    That is the spread of the gap between the two log-probs. It is sqrt(2 KL) while the models are
    close, and about the KL itself when they are not.
    """
    return weight * max(math.sqrt(2 * kl), kl)


def _weight_of_the_logprobs(step: Batch, pull: float) -> float:
    """How far the loss would fall if each completion's log-prob moved its way by one nat."""
    samples = [sample for sample in step.samples if sample.scored]
    weight = sum(
        (fmean(map(abs, each.advantages)) + pull) * fmean(each.weights) for each in samples
    )
    # With no advantage at all, the gradient is that of another term, such as the KL.
    return weight or sum(fmean(sample.weights) for sample in samples)
