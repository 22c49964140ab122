"""`Rollouts`, the one source of scored groups for training, evaluation and dry runs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from torch import Tensor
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
from fastgrpo.training.types import Prompt, ScoredGroup, Trajectory


@dataclass
class Rollouts:
    """Each rank samples and rewards its share of a batch's prompts, and then every rank gets all the groups."""

    runtime: Runtime
    rewards: Rewards
    template_kwargs: Mapping[str, Any]
    prompts: Iterator[Sequence[Prompt]] = field(default_factory=lambda: iter(()))  # a batch at a time
    metrics: Metrics = field(default_factory=Metrics)  # gets each batch's lengths and rewards
    ranks: Ranks = field(default_factory=Ranks)
    rollout_func: Callable[..., list[Trajectory]] | None = None  # in place of the engine
    reward_seconds: float = 0.0  # that the latest batch spent in reward functions

    def next_batch(self, params: SamplingParams, state: TrainerState) -> list[ScoredGroup]:
        """A group of `params.n` trajectories for each prompt of the next batch. Empty once the prompts have run out."""
        if not (batch := next(self.prompts, None)):
            return []
        params = self._ending_with_the_turn(params, batch)
        own = [prompt for prompt in self.ranks.share(batch) for _ in range(params.n)]
        if not own:  # An evaluation's last batch may not reach every rank.
            trajectories = []
        elif self.rollout_func:
            trajectories = self.rollout_func(self.runtime, own, params)
        else:
            trajectories = run_episodes(AutoEngine(self.runtime), list(map(SingleTurn, own)), params)

        logged: list[tuple[str, float]] = []
        extra: dict[str, list[Any]] = defaultdict(list)
        helpers = {  # as TRL gives them to reward functions
            "trainer_state": state,
            "log_metric": lambda name, value: logged.append((name, float(value))),
            "log_extra": lambda column, values: extra[column].extend(values),
        }
        started = time.perf_counter()
        share = self._grouped(trajectories, self.rewards.score(trajectories, helpers), extra, params.n) if own else []
        shares, logs, seconds = zip(*self.ranks.gather((share, logged, time.perf_counter() - started)), strict=True)

        groups, self.reward_seconds = self.ranks.joined(shares), max(seconds)
        self.metrics.add(group_metrics(groups), len(groups) * params.n)
        for name, value in chain.from_iterable(logs):
            self.metrics.add({name: value})
        return groups

    def _ending_with_the_turn(self, params: SamplingParams, prompts: Sequence[Prompt]) -> SamplingParams:
        """An answer in a chat also ends at the token with which the chat template ends a turn."""
        tokenizer = self.runtime.tokenizer
        if params.ignore_eos or not tokenizer.chat_template or all(isinstance(p.content, str) for p in prompts):
            return params
        token = end_of_turn_id(tokenizer, self.template_kwargs)
        return params if token is None else replace(params, stop_token_ids=[*(params.stop_token_ids or ()), token])

    def _grouped(self, ended: list[Trajectory], rewards: Tensor, extra: dict[str, Any], size: int) -> list[ScoredGroup]:
        totals, groups = total_rewards(rewards, self.rewards.weights), []
        notes = [{name: values[i] for name, values in extra.items() if i < len(values)} for i in range(len(ended))]
        for part in (slice(start, start + size) for start in range(0, len(ended), size)):
            by_name = dict(zip(self.rewards.names, rewards[part].T, strict=True))
            groups.append(ScoredGroup(ended[part], totals[part], by_name, notes[part]))
        return groups
