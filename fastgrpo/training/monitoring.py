"""Watches training: where each step's time goes, what it looked like, and whether anything is being learned."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fastgrpo.episodes.scored import ScoredGroup, trajectories_of
from fastgrpo.policy import fast_paths, memory
from fastgrpo.policy.memory.estimate import StepEstimate
from fastgrpo.policy.scoring import Scorer
from fastgrpo.runs.records import Noted, StepSummary
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.display import notes_of, step_summary, why_nothing_is_learned
from fastgrpo.training.metrics import Metrics
from fastgrpo.training.rollouts import GenerationBatch
from fastgrpo.training.schedule import Schedule
from fastgrpo.training.types import Sample

logger = logging.getLogger(__name__)

_PATIENCE = 5  # generation batches in a row that teach nothing, before a warning
_MOST_FLAT_GROUPS = 128  # in a row, before a run that replaces them ends
_USUAL_PROMPT = 256  # tokens


@dataclass
class Monitor:
    """For one call of `train`."""

    warns: bool  # True on the first rank only
    metrics: Metrics = field(default_factory=Metrics)
    groups: Sequence[ScoredGroup] = ()  # of the latest generation batch
    samples: Sequence[Sample] = ()
    new_tokens: int = 0  # that this step sampled, with their prompts
    _tried: Sequence[ScoredGroup] = ()  # that this step sampled
    _useless_batches: int = 0
    _useless_groups: int = 0

    def start_step(self) -> None:
        self._started, self._sampling, self._rewards, self.new_tokens = (
            time.perf_counter(),
            0.0,
            0.0,
            0,
        )
        self._tried = ()

    def sampled(self, batch: GenerationBatch, samples: Sequence[Sample]) -> None:
        self.groups, self.samples, self._rewards = batch.groups, samples, batch.reward_seconds
        self._sampling = max(time.perf_counter() - self._started - self._rewards, 0.0)
        self._reward = batch.metrics.get("reward", math.nan)
        self.new_tokens = sum(
            len(each.prompt_ids) + each.scored for each in trajectories_of(batch.tried)
        )
        self._tried = batch.tried
        self.metrics.add(batch.metrics, len(samples))
        self.metrics.add_each(batch.logged)
        self._reason = why_nothing_is_learned(batch.groups, samples)
        self._useless_batches = self._useless_batches + 1 if self._reason else 0
        self._useless_groups = self._useless_groups + len(batch.tried) if self._reason else 0
        if self._useless_batches == _PATIENCE and self.warns:
            logger.warning(
                "fastgrpo: nothing is being learned. GRPO learns from differences in reward within a group, and the "
                "last %d batches had none to learn from. %s",
                _PATIENCE,
                self._reason,
            )

    def notes(self, number: int) -> list[Noted]:
        return notes_of(self._tried, number)

    def gives_up(self) -> bool:
        """Whether the search for prompts that teach has failed for so long that the run should end. If so, says why."""
        is_hopeless = (
            self._useless_batches >= _PATIENCE and self._useless_groups >= _MOST_FLAT_GROUPS
        )
        if is_hopeless and self.warns:
            logger.warning(
                "fastgrpo: training ends early, since none of the last %d prompts had anything to teach. %s "
                "To train on all the same, set flat_group_retries=0.",
                self._useless_groups,
                self._reason,
            )
        return is_hopeless

    def finish_step(
        self, number: int, step: Sequence[Sample], device: torch.device
    ) -> StepSummary | None:
        """There is no summary if the run resumed inside a generation batch, of which it has only the samples."""
        seconds = time.perf_counter() - self._started
        speed = sum(len(sample.completion_ids) for sample in step) / seconds
        self.metrics.add(
            {
                "step_time": seconds,
                "time/sampling": self._sampling,
                "time/rewards": self._rewards,
                "time/update": seconds - self._sampling - self._rewards,
                "tokens_per_second": speed,
                "memory_gib": memory.used_bytes(device) / 2**30,
            }
        )
        return step_summary(self.groups, self._reward, number, speed) if self.groups else None


def memory_plan(scorer: Scorer, schedule: Schedule, args: GRPOConfig) -> str:
    """Describes the longest step that the config allows. Each real step is planned again as it comes."""
    policy, size = scorer.policy, schedule.step_size // args.world_size
    completion = min(args.max_completion_length or policy.max_seq_length, policy.max_seq_length - 1)
    prompt = min(args.max_prompt_length or _USUAL_PROMPT, policy.max_seq_length - completion)
    room = memory.cache_bytes(policy.device, policy.gpu_memory_utilization)
    step = StepEstimate(
        scorer.footprint,
        scorer.plan(scorer.checkpointing),
        room,
        prompt,
        completion,
        schedule.group_size,
        size // schedule.group_size,
        fast_paths.packs(policy),
        scorer.max_tokens,
        steps_sampled=(schedule.batches_ahead + 1) * schedule.generation_size // schedule.step_size,
    )
    where = f", on each of {args.world_size} ranks" * (args.world_size > 1)
    title = f"Memory plan for {size} completions of {completion:,} tokens on prompts of {prompt:,}{where}:"
    return "\n  ".join(
        [
            title,
            "Rollouts: in vLLM" if policy.uses_vllm else step.rollout_line(),
            step.update_line(),
        ]
    )
