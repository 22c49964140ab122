"""The model's side of a step: micro-batches under a token budget, through packed scoring, to a loss."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgrpo.model import memory, packing
from fastgrpo.model.runtime import Runtime
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.correction import Correction, correction_metrics
from fastgrpo.training.losses import policy_loss
from fastgrpo.training.metrics import Metrics, loss_metrics
from fastgrpo.training.reference import Reference
from fastgrpo.training.types import Sample, Scores


@dataclass
class Update:
    runtime: Runtime
    args: GRPOConfig
    checkpointing: bool | None
    reference: Reference | None = None  # None until training begins: the policy is then its own reference

    def with_fixed_logprobs(self, samples: list[Sample], *, off_policy: bool) -> list[Sample]:
        """Add the log-probs that later steps cannot compute: the sampling policy's, and the reference's."""
        live = self._live(samples)
        absent: list[Tensor | None] = [None] * len(live)
        estimates_kl = self.args.beta > 0 and self.args.kl_estimator == "k3"
        old = self._logprobs(live, reference=False) if off_policy else absent
        ref = self._logprobs(live, reference=True) if estimates_kl else absent
        filled = {
            id(sample): dataclasses.replace(sample, old_logprobs=a, ref_logprobs=b)
            for sample, a, b in zip(live, old, ref, strict=True)
        }
        return [filled.get(id(sample), sample) for sample in samples]

    def run(self, step: Sequence[Sample], metrics: Metrics, backward: Callable[[Tensor], None] | None) -> Tensor:
        """The loss of one step's samples, with `backward` called on each micro-batch's part of it."""
        plan, live = self._plan(), self._live(step)
        total = torch.zeros((), device=self.runtime.device)
        sums: dict[str, list[float]] = defaultdict(list)
        corrections: list[Correction] = []
        for samples in packing.split(live, plan.token_budget, packed=self.runtime.packs):
            recompute = packing.token_cost(samples, packed=self.runtime.packs) > plan.tokens_without_checkpointing
            loss, observed, correction = policy_loss(self._scores(samples, recompute), samples, step, self.args)
            if backward:
                backward(loss)
            total += loss.detach()
            corrections += [correction] if correction else []
            for name, values in observed.items():
                sums[name] += values.tolist()
        if backward and not live:
            backward(self.runtime.zero_loss())
        metrics.add(
            loss_metrics(step, live, sums, self.args) | correction_metrics(corrections, self.args), weight=len(step)
        )
        return total

    def _scores(self, samples: Sequence[Sample], recompute: bool) -> Scores:
        runtime, args = self.runtime, self.args
        batch = runtime.batch(samples)
        reference = None
        if args.beta > 0 and args.kl_estimator == "exact":
            with self._frozen(reference=True), runtime.autocast():
                reference = runtime.predict(batch.inputs, args.temperature)
        with runtime.autocast():
            policy = runtime.predict(batch.inputs, args.temperature, recompute=recompute)
            return Scores(*policy.logprobs(batch.targets), None if reference is None else policy.kl(reference))

    def _logprobs(self, samples: Sequence[Sample], *, reference: bool) -> list[Tensor | None]:
        results: list[Tensor | None] = []
        with self._frozen(reference=reference), self.runtime.autocast():
            for part in packing.split(samples, self._plan().token_budget, packed=self.runtime.packs):
                batch = self.runtime.batch(part)
                logprobs, _ = self.runtime.predict(batch.inputs, self.args.temperature).logprobs(batch.targets)
                results += logprobs.split([sample.scored for sample in part])
        return results

    def _live(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples that can have a gradient."""
        return [sample for sample in samples if sample.scored and (sample.advantage or self.args.beta)]

    @contextmanager
    def _frozen(self, *, reference: bool) -> Iterator[None]:
        weights = self.reference.applied() if reference and self.reference else nullcontext()
        with torch.no_grad(), self.runtime.evaluating(), weights:
            yield

    def _plan(self) -> memory.UpdatePlan:
        plan = self.runtime.plan(self.checkpointing)
        return dataclasses.replace(plan, token_budget=self.args.max_tokens_per_batch or plan.token_budget)
