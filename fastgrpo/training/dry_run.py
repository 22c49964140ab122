"""The dry run: samples as training would, shows the rewards, and times a step."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.types import Prompt
from fastgrpo.policy.engines import best_engine
from fastgrpo.training.advice import StepTime, advice, why_nothing_is_learned
from fastgrpo.training.batch import Batch
from fastgrpo.training.display import print_completions
from fastgrpo.training.epochs import Epochs
from fastgrpo.training.hints import Hints
from fastgrpo.training.learner import Learner
from fastgrpo.training.losses import PolicyLoss
from fastgrpo.training.metrics import loss_metrics
from fastgrpo.training.preparing import as_step, with_fixed_logprobs
from fastgrpo.training.preview import first_prompt


@dataclass(frozen=True)
class DryRun:
    epochs: Epochs
    new_source: Callable[[], Source]
    make_batch: Callable[[Sequence[ScoredGroup]], Batch]
    learner: Learner
    loss: PolicyLoss
    state: TrainerState
    rewards: Rewards
    params: SamplingParams
    hints: Hints | None

    def run(self, shown: int, sampled: int) -> None:
        """Prints `shown` groups, and advice from `sampled` of them."""
        schedule = self.epochs.schedule
        ranks = self.learner.ranks
        prompts = list(islice(self.epochs.prompts.once(), max(shown, sampled)))
        timed = prompts[: schedule.prompts_per_batch]
        rest = prompts[schedule.prompts_per_batch :]
        with ranks.together():
            if not self.loss.has_rollout_func:
                best_engine(self.learner.scorer.policy)  # Its self-checks are no part of a step.
            started = time.perf_counter()
            groups, reward_seconds = self._score(timed)
            sampling_seconds = time.perf_counter() - started - reward_seconds
            if rest:
                groups += self._score(rest)[0]
            batch = self.make_batch(groups)
            update_seconds, teacher_kl = self._try_an_update(batch)
        if not ranks.is_first:
            return

        print(first_prompt(groups, self.epochs.prompts.rules.task, self.rewards))
        print_completions(groups, batch, limit=shown * schedule.group_size)
        reason = None if self.loss.teacher else why_nothing_is_learned(groups, batch)
        if reason:
            print(f"\nThese groups would teach nothing. {reason}")
        scale = schedule.prompts_per_batch / len(timed) / schedule.steps_per_batch
        step = StepTime(scale * sampling_seconds, scale * reward_seconds, update_seconds)
        steps = self.epochs.total_steps
        print(advice(groups, batch, step, steps, self.epochs.args, teacher_kl), flush=True)

    def _score(self, prompts: list[Prompt]) -> tuple[list[ScoredGroup], float]:
        """For each prompt, the group that training would take. And the seconds of their rewards."""
        title = None if self.epochs.args.disable_tqdm else "Dry run"
        ranks = self.learner.ranks
        tried: list[list[ScoredGroup]] = [[] for _ in prompts]
        waiting = dict(enumerate(prompts))
        with self.new_source() as source:
            while waiting:
                batches = [list(waiting.values())]
                (scored,) = score_prompts(source, batches, self.params, title, self.state, ranks)
                for place, group in zip(waiting, scored.groups, strict=True):
                    tried[place].append(group)
                waiting = self._with_hints({place: tried[place] for place in waiting})
            return [own[-1] for own in tried], source.reward_seconds

    def _with_hints(self, tried: Mapping[int, Sequence[ScoredGroup]]) -> dict[int, Prompt]:
        if not self.hints:
            return {}
        prompts = {place: self.hints.next_prompt(own) for place, own in tried.items()}
        return {place: prompt for place, prompt in prompts.items() if prompt}

    def _try_an_update(self, batch: Batch) -> tuple[float, float | None]:
        """The seconds of a step's forward and backward passes, and any KL to a teacher.

        Both are from up to a step of the groups that need those passes.
        """
        step_size = self.epochs.schedule.step_size
        groups = {batch.group_of(sample) for sample in batch.samples if self.loss.needs(sample)}
        needed = [each for each in range(batch.episodes) if each // batch.group_size in groups]
        if not needed:
            return 0.0, None
        step = batch.select(needed[:step_size])
        scorer = self.learner.scorer
        scorer.plan(scorer.checkpointing)  # which runs the self-checks

        started = time.perf_counter()
        step = with_fixed_logprobs(step, self.learner, self.loss)
        step = as_step(step, self.learner, self.loss)
        with torch.enable_grad():
            stats = self.learner.run(step, self.loss)  # They come to the CPU, so it waits.
        scorer.policy.model.zero_grad()
        seconds = time.perf_counter() - started
        seconds *= (step_size / step.episodes) * (len(needed) / batch.episodes)
        return seconds, loss_metrics(stats, step, self.loss).get("teacher_kl")
