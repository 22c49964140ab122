"""The model's side of a step: this rank's groups, through packed scoring, to a loss."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastgrpo.model import memory
from fastgrpo.model.memory.estimate import StepEstimate
from fastgrpo.model.reference import Reference
from fastgrpo.model.runtime import Runtime
from fastgrpo.modeling.activations import Keep
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.correction import correction_metrics
from fastgrpo.training.distributed import Ranks
from fastgrpo.training.losses import Tally, policy_loss
from fastgrpo.training.metrics import Metrics, loss_metrics
from fastgrpo.training.passes import Passes
from fastgrpo.training.schedule import Schedule
from fastgrpo.training.types import Logprobs, Sample, Scores

_USUAL_PROMPT = 256


@dataclass
class Update:
    runtime: Runtime
    args: GRPOConfig
    checkpointing: memory.Checkpointing
    ranks: Ranks
    reference: Reference | None = None  # None until training begins: the policy is then its own reference
    _passes: Passes = field(init=False)

    def __post_init__(self) -> None:
        self._passes = Passes(self.runtime, self.args.max_tokens_per_batch)

    def with_fixed_logprobs(self, samples: list[Sample], group_size: int, *, off_policy: bool) -> list[Sample]:
        """Add the log-probs that later steps cannot compute: the sampling policy's, and the reference's."""
        estimates_kl = self.args.beta > 0 and self.args.kl_estimator == "k3"
        if not (off_policy or estimates_kl):
            return samples

        def filled() -> list[Sample]:
            own = self.ranks.share(samples, group_size)
            live = self._live(own)
            absent = [None] * len(live)
            old = self._logprobs(live, reference=False) if off_policy else absent
            ref = self._logprobs(live, reference=True) if estimates_kl else absent
            changed = {
                id(sample): dataclasses.replace(sample, old_logprobs=a, ref_logprobs=b)
                for sample, a, b in zip(live, old, ref, strict=True)
            }
            return [changed.get(id(sample), sample) for sample in own]

        return self.ranks.joined(self.ranks.gather(filled), group_size)

    def run(
        self, step: Sequence[Sample], group_size: int, metrics: Metrics, backward: Callable[[Tensor], None] | None
    ) -> float:
        """The loss of one step's samples, with `backward` called on each of this rank's parts of it."""

        def learn(samples: list[Sample], keep: Keep) -> Tally:
            loss, tally = policy_loss(self._scores(samples, keep), samples, step, self.args)
            if backward:
                backward(loss)
            return tally.on_the_host()

        live = self._live(self.ranks.share(step, group_size))
        shares = self.ranks.gather(
            lambda: self._passes.run(live, self.checkpointing, learn, self.runtime.model.zero_grad)
        )
        tallies = [tally for share in shares for tally in share]
        corrections = [tally.correction for tally in tallies if tally.correction]
        metrics.add(loss_metrics(step, tallies, self.args) | correction_metrics(corrections, self.args), len(step))
        return sum(tally.loss.item() for tally in tallies)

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

    def _logprobs(self, samples: Sequence[Sample], *, reference: bool) -> list[Logprobs]:
        def score(part: list[Sample], _: Keep) -> list[Logprobs]:
            batch = self.runtime.batch(part)
            logprobs, _entropy = self.runtime.predict(batch.inputs, self.args.temperature).logprobs(batch.targets)
            return [tuple(own.tolist()) for own in logprobs.cpu().split([sample.scored for sample in part])]

        with self._frozen(reference=reference), self.runtime.autocast():
            return [logprobs for part in self._passes.run(samples, True, score) for logprobs in part]

    def _live(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples that can have a gradient."""
        return [sample for sample in samples if sample.scored and (sample.advantage or self.args.beta)]

    @contextmanager
    def _frozen(self, *, reference: bool) -> Iterator[None]:
        weights = self.reference.applied() if reference and self.reference else nullcontext()
        with torch.no_grad(), self.runtime.evaluating(), weights:
            yield

    def described(self, schedule: Schedule) -> str:
        """The memory plan, for the longest step that the config allows. Each step is planned again as it comes."""
        runtime, args, size = self.runtime, self.args, schedule.step_size // self.ranks.count
        completion = min(args.max_completion_length or runtime.max_seq_length, runtime.max_seq_length - 1)
        prompt = min(args.max_prompt_length or _USUAL_PROMPT, runtime.max_seq_length - completion)
        room = memory.cache_bytes(runtime.device, runtime.gpu_memory_utilization)
        step = StepEstimate(
            runtime.footprint, runtime.plan(self.checkpointing), room, prompt, completion, schedule.group_size,
            size // schedule.group_size, runtime.packs, args.max_tokens_per_batch,
        )  # fmt: skip
        where = f", on each of {self.ranks.count} ranks" * (self.ranks.count > 1)
        title = f"Memory plan for {size} completions of {completion:,} tokens on prompts of {prompt:,}{where}:"
        return "\n  ".join([title, "Rollouts: in vLLM" if runtime.serving else step.rollout_line(), step.update_line()])
