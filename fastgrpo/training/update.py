"""The model's side of a step: micro-batches under a token budget, through packed scoring, to a loss."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgrpo.model import memory, packing
from fastgrpo.model.outlook import Outlook
from fastgrpo.model.runtime import Runtime
from fastgrpo.patches.checkpointing import Keep
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.correction import Correction, correction_metrics
from fastgrpo.training.losses import policy_loss
from fastgrpo.training.metrics import Metrics, loss_metrics
from fastgrpo.training.reference import Reference
from fastgrpo.training.schedule import Schedule
from fastgrpo.training.types import Sample, Scores

_USUAL_PROMPT = 256


@dataclass
class Update:
    runtime: Runtime
    args: GRPOConfig
    checkpointing: memory.Checkpointing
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
        plan, live = self.runtime.plan(self.checkpointing), self._live(step)
        total = torch.zeros((), device=self.runtime.device)
        sums: dict[str, list[float]] = defaultdict(list)
        corrections: list[Correction] = []
        for samples in self._batches(plan, live):
            keep = plan.keep(packing.token_cost(samples, packed=self.runtime.packs))
            loss, observed, correction = policy_loss(self._scores(samples, keep), samples, step, self.args)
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

    def _scores(self, samples: Sequence[Sample], keep: Keep) -> Scores:
        runtime, args = self.runtime, self.args
        batch = runtime.batch(samples)
        reference = None
        if args.beta > 0 and args.kl_estimator == "exact":
            with self._frozen(reference=True), runtime.autocast():
                reference = runtime.predict(batch.inputs, args.temperature)
        with runtime.autocast():
            policy = runtime.predict(batch.inputs, args.temperature, keep=keep)
            return Scores(*policy.logprobs(batch.targets), None if reference is None else policy.kl(reference))

    def _logprobs(self, samples: Sequence[Sample], *, reference: bool) -> list[Tensor | None]:
        results: list[Tensor | None] = []
        with self._frozen(reference=reference), self.runtime.autocast():
            for part in self._batches(self.runtime.plan(True), samples):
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

    def _batches(self, plan: memory.UpdatePlan, samples: Sequence[Sample]) -> list[list[Sample]]:
        return plan.batches(samples, packed=self.runtime.packs, limit=self.args.max_tokens_per_batch)

    def described(self, schedule: Schedule) -> str:
        """The memory plan, for the longest step that the config allows. Each step is planned again as it comes."""
        runtime, args = self.runtime, self.args
        completion = min(args.max_completion_length or runtime.max_seq_length, runtime.max_seq_length - 1)
        prompt = min(args.max_prompt_length or _USUAL_PROMPT, runtime.max_seq_length - completion)
        room = memory.cache_bytes(runtime.device, runtime.gpu_memory_utilization)
        step = Outlook(
            runtime.footprint, runtime.plan(self.checkpointing), room, prompt, completion, schedule.group_size,
            schedule.step_size // schedule.group_size, runtime.packs, args.max_tokens_per_batch,
        )  # fmt: skip
        title = f"Memory plan for {schedule.step_size} completions of {completion:,} tokens on prompts of {prompt:,}:"
        return "\n  ".join([title, "Rollouts: in vLLM" if runtime.serving else step.rollout_line(), step.update_line()])
