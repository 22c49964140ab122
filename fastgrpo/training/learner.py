"""`Learner` takes a batch through the model, in micro-batches that fit in memory.

Training, the warm start, evaluation and the dry run all use its one loop.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fastgrpo.patches.wrappers import through_wrapper
from fastgrpo.policy.reference import Reference
from fastgrpo.policy.scoring import Lesson, Scorer, Scores, zero_loss
from fastgrpo.training.batch import Batch, Sample, TokenValues
from fastgrpo.training.gradients import GradientGuard
from fastgrpo.util.ranks import Ranks

# What a loss observed, by name. Each has a value for each micro-batch, sample or token.
Stats = dict[str, Tensor]


class Scoring(NamedTuple):
    """What a loss needs of the forward pass. These are the keywords of `Scorer.score`."""

    temperature: float = 1.0
    kl_to: Reference | None = None
    trains_entropy: bool = False
    balances_experts: bool = False
    lesson: Lesson | None = None


class Loss(Protocol):
    @property
    def scoring(self) -> Scoring: ...

    def needs(self, sample: Sample) -> bool:
        """Whether the sample can have a gradient. If not, it skips the model."""

    def __call__(
        self, scores: Scores, samples: Sequence[Sample], step: Batch
    ) -> tuple[Tensor, Stats]:
        """The part of the loss of `step` that one micro-batch of `samples` makes up."""


@dataclass
class Learner:
    """Each rank takes its share of a batch's groups. Call it inside `ranks.together()`."""

    scorer: Scorer
    ranks: Ranks = field(default_factory=Ranks)
    backward: Callable[[Tensor], object] = Tensor.backward  # which may scale the loss first

    def __post_init__(self) -> None:
        self._guard = GradientGuard(self.scorer.policy.dtype)

    def run(self, batch: Batch, loss: Loss) -> Stats:
        """Adds the loss's gradient, unless gradients are off. Returns the stats of all ranks."""
        own = self.own_places(batch, loss)
        options = loss.scoring._asdict()
        for attempt in self.scorer.attempts([batch.samples[place] for place in own]):
            with attempt:  # If memory runs out, another attempt follows with more room.
                stats = []
                for micro_batch in attempt.micro_batches:
                    # No name holds the scores, so a failed pass frees its activations.
                    value, observed = loss(
                        self.scorer.score(micro_batch, **options), micro_batch.sequences, batch
                    )
                    if torch.is_grad_enabled():
                        self._backward(value)
                    stats.append(observed)
        return _joined(self.ranks.gather(_joined(stats)))

    def own_places(self, batch: Batch, loss: Loss) -> list[int]:
        """Those of the samples that this rank takes through the model."""
        return _share(batch, loss.needs, self.ranks.index, self.ranks.count)

    def measure(self, batch: Batch, loss: Loss) -> Stats:
        """The stats without a gradient, and without dropout."""
        with torch.no_grad(), self.scorer.policy.evaluating():
            return self.run(batch, loss)

    def read(
        self,
        batch: Batch,
        name: Literal["logprobs", "entropy"],
        needs: Callable[[Sample], bool],
        temperature: float,
        reference: Reference | None = None,
    ) -> list[TokenValues | None]:
        """Each sample's log-probs or entropies, or None if it is not one that `needs` them.

        With a `reference`, they are that model's.
        """
        with reference.applied() if reference else nullcontext():
            stats = self.measure(batch, _Reading(name, needs, Scoring(temperature)))
        values = stats[name].tolist() if stats else []
        found: list[TokenValues | None] = [None] * len(batch.samples)
        start = 0
        for rank in range(self.ranks.count):
            for place in _share(batch, needs, rank, self.ranks.count):
                stop = start + batch.samples[place].scored
                found[place] = tuple(values[start:stop])
                start = stop
        return found

    def average_gradients(self, wrapped: nn.Module) -> None:
        """Averages the ranks' gradients, by one empty pass through the model's wrapper for DDP.

        Micro-batches bypass DDP, so ranks may have any number of them. The pass also gives the
        optimizer a gradient when no sample had one.
        """
        self._backward(through_wrapper(wrapped, partial(zero_loss, self.scorer.policy)))

    def skips_step(self, *, has_scaler: bool) -> bool:
        """Whether the gradient is not finite, so that the optimizer will change nothing."""
        return self._guard.skips(self.scorer.policy.model, has_scaler=has_scaler)

    def _backward(self, loss: Tensor) -> None:
        try:
            self.backward(loss * self.ranks.count)  # DDP will divide by the number of ranks.
        finally:
            loss.detach_()  # If memory ran out, the activations must not outlive the attempt.


def total_loss(stats: Stats) -> float:
    """It is 0 if every sample skipped the model."""
    return float(stats["loss"].sum()) if stats else 0.0


@dataclass
class _Reading:
    """In the place of a loss, it only keeps one of the scores."""

    name: str
    is_needed: Callable[[Sample], bool]
    scoring: Scoring

    def needs(self, sample: Sample) -> bool:
        return self.is_needed(sample)

    def __call__(
        self, scores: Scores, samples: Sequence[Sample], step: Batch
    ) -> tuple[Tensor, Stats]:
        return torch.zeros(()), {self.name: getattr(scores, self.name)}


def _share(batch: Batch, needs: Callable[[Sample], bool], rank: int, ranks: int) -> list[int]:
    """The places of the samples that a rank takes through the model. Groups are dealt out.

    Within a group, prompts that begin alike come together, so that a micro-batch can share them.
    """
    keys = {
        place: (batch.group_of(sample), sample.prompt_ids)
        for place, sample in enumerate(batch.samples)
        if batch.group_of(sample) % ranks == rank and needs(sample)
    }
    return sorted(keys, key=keys.__getitem__)


def _joined(parts: Sequence[Stats]) -> Stats:
    """The stats of several micro-batches or ranks as one, on the CPU."""
    columns: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, values in part.items():
            columns.setdefault(name, []).append(values)
    return {name: torch.cat(values).cpu() for name, values in columns.items()}
