"""Watches training: where each step's time goes, and whether anything is being learned."""

import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fastgrpo.episodes.scored import ScoredGroup, trajectories_of
from fastgrpo.policy import fast_paths, memory
from fastgrpo.policy.memory.estimate import StepEstimate, gib
from fastgrpo.policy.scoring import Scorer
from fastgrpo.policy.teacher import Teacher
from fastgrpo.runs.recorder import Recorder
from fastgrpo.training.advice import why_nothing_is_learned
from fastgrpo.training.batch import Batch
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.display import notes_of, print_completions, step_summary
from fastgrpo.training.hints import hint_length
from fastgrpo.training.metrics import Metrics
from fastgrpo.training.rollouts import SampledGroups
from fastgrpo.training.schedule import Schedule
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

_PATIENCE = 5  # generation batches in a row that teach nothing, before a warning
_MOST_FLAT_GROUPS = 128  # in a row, before a run that replaces them ends
_USUAL_PROMPT = 256  # tokens


class Monitor:
    """For one call of `train`. Only the first rank `speaks`."""

    def __init__(self, recorder: Recorder, *, speaks: bool, has_teacher: bool = False) -> None:
        self.metrics = Metrics()  # since the last log
        self.batch: Batch | None = None  # the latest generation batch
        self._recorder = recorder
        self._speaks = speaks
        self._has_teacher = has_teacher  # which has something to teach in every group
        self._groups: Sequence[ScoredGroup] = ()  # of that batch
        self._reward = math.nan
        self._why_useless: str | None = None
        self._useless_batches = 0  # in a row
        self._useless_groups = 0
        self.start_step()

    def start_step(self) -> None:
        self._started = time.perf_counter()
        self._sampling_seconds = 0.0
        self._reward_seconds = 0.0
        self._tried: Sequence[ScoredGroup] = ()  # all that this step has sampled

    @property
    def has_hints(self) -> bool:
        """Whether any group of the latest batch has one."""
        return any(map(hint_length, self._groups))

    @property
    def new_tokens(self) -> int:
        """Those that this step has sampled, with their prompts."""
        sequences = (one for each in trajectories_of(self._tried) for one in each.sequences)
        return sum(len(sequence.prompt_ids) + sequence.scored for sequence in sequences)

    def sampled(self, sampled: SampledGroups, batch: Batch) -> None:
        seconds = time.perf_counter() - self._started
        self._reward_seconds = sampled.reward_seconds
        self._sampling_seconds = max(seconds - sampled.reward_seconds, 0.0)
        self.batch = batch
        self._groups = sampled.groups
        self._tried = sampled.tried
        self._reward = sampled.metrics.get("reward", math.nan)
        self.metrics.add(sampled.metrics, batch.episodes)
        self.metrics.add_each(sampled.logged)
        if not self._has_teacher:
            self._watch_learning(sampled, batch)

    def gives_up(self) -> bool:
        """Whether no prompt has taught anything for so long that the run should end."""
        if self._useless_batches < _PATIENCE or self._useless_groups < _MOST_FLAT_GROUPS:
            return False
        if self._speaks:
            logger.warning(
                "fastgrpo: training ends early, since none of the last %d prompts had anything to "
                "teach. %s To train on all the same, set flat_group_retries=0.",
                self._useless_groups,
                self._why_useless,
            )
        return True

    def finish_step(self, number: int, step: Batch, device: torch.device) -> None:
        seconds = time.perf_counter() - self._started
        speed = sum(len(sample.completion_ids) for sample in step.samples) / seconds
        costs = {
            "step_time": seconds,
            "time/sampling": self._sampling_seconds,
            "time/rewards": self._reward_seconds,
            "time/update": seconds - self._sampling_seconds - self._reward_seconds,
            "tokens_per_second": speed,
            "memory_gib": memory.used_bytes(device) / 2**30,
        }
        self.metrics.add(costs)
        summary = None
        if self._groups:  # A run that resumed inside a generation batch has only its tokens.
            summary = step_summary(self._groups, self._reward, number, speed)
        self._recorder.note_step(summary, notes_of(self._tried, number))

    def print_completions(self, limit: int | None) -> None:
        if self.batch and self._speaks:
            print_completions(self._groups, self.batch, limit)

    def _watch_learning(self, sampled: SampledGroups, batch: Batch) -> None:
        self._why_useless = why_nothing_is_learned(sampled.groups, batch)
        if self._why_useless is None:
            self._useless_batches = 0
            self._useless_groups = 0
            return
        self._useless_batches += 1
        self._useless_groups += len(sampled.tried)
        if self._useless_batches == _PATIENCE and self._speaks:
            logger.warning(
                "fastgrpo: nothing is being learned. GRPO learns from differences in reward within "
                "a group, and the last %d batches had none to learn from. %s",
                _PATIENCE,
                self._why_useless,
            )


def introduction(
    scorer: Scorer,
    schedule: Schedule,
    args: GRPOConfig,
    start: Path | None,
    teacher: Teacher | None = None,
) -> str:
    """What a run says before its first step."""
    lines = [_how_it_learns(schedule, args), _memory_plan(scorer, schedule, args)]
    if teacher:
        lines.append(_teachers_memory(teacher))
    if scorer.policy.is_bf16_for_speed:
        lines.append(
            "Multiplying in bfloat16, which this CPU does faster. "
            "For fp32, load with dtype='float32'."
        )
    if start:
        lines.append(f"Resuming from {start}")
    return "\n".join(lines)


def _teachers_memory(teacher: Teacher) -> str:
    line = f"  Teacher:  {gib(teacher.nbytes)}, for {printable(teacher.name)}"
    if teacher.offloaded_bytes:
        line += f", of which {gib(teacher.offloaded_bytes)} wait on the host"
    return line


def _how_it_learns(schedule: Schedule, args: GRPOConfig) -> str:
    prompts = schedule.step_size // schedule.group_size
    step = f"Each step learns from {prompts} x {schedule.group_size} completions"
    if args.num_generations_trained:
        step += f" (the {args.num_generations_trained} of each group that differ most)"
    if args.chooses_learning_rate:
        return f"{step}, at a learning rate that the run chooses."
    return f"{step}, and learning_rate is {args.learning_rate:g}."


def _memory_plan(scorer: Scorer, schedule: Schedule, args: GRPOConfig) -> str:
    """Describes the longest step that the config allows. Each real step is planned again."""
    policy = scorer.policy
    rows = schedule.step_size // args.world_size
    context = policy.max_seq_length
    completion = min(args.max_completion_length or context, context - 1)
    prompt = min(args.max_prompt_length or _USUAL_PROMPT, context - completion)
    sampled_at_once = (schedule.batches_ahead + 1) * schedule.generation_size
    room = memory.cache_bytes(policy.device, policy.gpu_memory_utilization)
    step = StepEstimate(
        scorer.footprint,
        scorer.plan(scorer.checkpointing),
        room,
        prompt,
        completion,
        schedule.group_size,
        rows // schedule.group_size,
        fast_paths.packs(policy),
        scorer.max_tokens,
        steps_sampled=sampled_at_once // schedule.step_size,
    )
    title = f"Memory plan for {rows} completions of {completion:,} tokens on prompts of {prompt:,}"
    if args.world_size > 1:
        title += f", on each of {args.world_size} ranks"
    rollouts = "Rollouts: in vLLM" if policy.uses_vllm else step.rollout_line()
    return f"{title}:\n  {rollouts}\n  {step.update_line()}"
