"""`Rollouts`, the one source of scored groups for training, evaluation and dry runs."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import TrainerState

from fastgrpo.model.engines import AutoEngine
from fastgrpo.model.runtime import Runtime
from fastgrpo.model.tokens import end_of_turn_id
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.training.advantages import total_rewards
from fastgrpo.training.distributed import Ranks
from fastgrpo.training.episodes import SingleTurn, run_episodes
from fastgrpo.training.metrics import Metrics, group_metrics
from fastgrpo.training.rewards.functions import Rewards
from fastgrpo.training.rollout_func import RolloutFunction
from fastgrpo.training.types import Prompt, ScoredGroup, Trajectory


@dataclass
class _RewardLog:
    """What reward functions report beside their rewards, through the helpers that TRL gives them."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra[column].extend(values)


@dataclass
class Rollouts:
    """Each rank samples and rewards its share of a batch's prompts, and then every rank gets all the groups."""

    runtime: Runtime
    rewards: Rewards
    template_kwargs: Mapping[str, Any]
    prompts: Iterator[Sequence[Prompt]] = field(default_factory=lambda: iter(()))  # a batch at a time
    metrics: Metrics = field(default_factory=Metrics)  # gets each batch's lengths and rewards
    ranks: Ranks = field(default_factory=Ranks)
    rollout_func: RolloutFunction | None = None  # in place of the engine
    reward_seconds: float = 0.0  # that the latest batch spent in reward functions

    def next_batch(self, params: SamplingParams, state: TrainerState) -> list[ScoredGroup]:
        """A group of `params.n` trajectories for each prompt of the next batch. Empty once the prompts have run out."""
        if not (batch := next(self.prompts, None)):
            return []
        params, log, scored, seconds = self._ending_with_the_turn(params, batch), _RewardLog(), [], 0.0
        if own := [prompt for prompt in self.ranks.share(batch) for _ in range(params.n)]:
            if self.rollout_func:
                trajectories = self.rollout_func(self.runtime, own, params)
            else:
                trajectories = run_episodes(AutoEngine(self.runtime), list(map(SingleTurn, own)), params)
            helpers = {"trainer_state": state, "log_metric": log.log_metric, "log_extra": log.log_extra}
            started = time.perf_counter()
            rewards = self.rewards.score(trajectories, helpers)
            seconds = time.perf_counter() - started
            scored = self._grouped(trajectories, rewards, log, params.n)

        shares, logged, times = zip(*self.ranks.gather((scored, log.metrics, seconds)), strict=True)
        groups, self.reward_seconds = self.ranks.joined(shares), max(times)
        self.metrics.add(group_metrics(groups), len(groups) * params.n)
        for name, value in (entry for entries in logged for entry in entries):
            self.metrics.add({name: value})
        return groups

    def _ending_with_the_turn(self, params: SamplingParams, prompts: Sequence[Prompt]) -> SamplingParams:
        """An answer in a chat also ends at the token with which the chat template ends a turn."""
        tokenizer = self.runtime.tokenizer
        if params.ignore_eos or not tokenizer.chat_template or all(isinstance(p.content, str) for p in prompts):
            return params
        token = end_of_turn_id(tokenizer, self.template_kwargs)
        return params if token is None else replace(params, stop_token_ids=[*(params.stop_token_ids or ()), token])

    def _grouped(
        self, trajectories: list[Trajectory], rewards: torch.Tensor, log: _RewardLog, size: int
    ) -> list[ScoredGroup]:
        totals = total_rewards(rewards, self.rewards.weights)
        notes = [{name: values[i] for name, values in log.extra.items() if i < len(values)} for i in range(len(totals))]
        parts = (slice(start, start + size) for start in range(0, len(totals), size))
        return [
            ScoredGroup(
                trajectories[part],
                totals[part],
                dict(zip(self.rewards.names, rewards[part].T, strict=True)),
                notes[part],
            )
            for part in parts
        ]
