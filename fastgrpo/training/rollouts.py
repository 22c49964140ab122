"""From prompts to rewarded groups. Each rank samples and rewards its share, and every rank ends with them all."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainerState

from fastgrpo.model.runtime import Runtime
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.training import rollout_func
from fastgrpo.training.advantages import group_advantages, total_rewards
from fastgrpo.training.config import GRPOConfig
from fastgrpo.training.distributed import Ranks
from fastgrpo.training.metrics import Metrics, length_metrics, reward_metrics
from fastgrpo.training.rewards.functions import Rewards
from fastgrpo.training.types import Attempt, Experience, Prompt, Sample


@dataclass
class _Share:
    """One rank's. A row is an attempt, each function's reward for it, and what they gave to `log_extra`."""

    rows: list[tuple[Attempt, list[float], dict[str, Any]]] = field(default_factory=list)
    logged: list[tuple[str, float]] = field(default_factory=list)
    reward_seconds: float = 0.0


@dataclass
class Collector:
    runtime: Runtime
    args: GRPOConfig
    rewards: Rewards
    ranks: Ranks
    rollout: Callable[[list[Any]], Mapping[str, Any]] | None = None  # in place of the engine

    def collect(
        self, prompts: Sequence[Prompt], params: SamplingParams, metrics: Metrics, state: TrainerState
    ) -> Experience:
        args, weights = self.args, self.rewards.weights
        params = rollout_func.with_end_of_turn(params, prompts, self.runtime, args.chat_template_kwargs or {})
        shares = self.ranks.gather(lambda: self._share(self.ranks.share(prompts), params, state))
        tried, scores, notes = zip(*self.ranks.joined([share.rows for share in shares], params.n), strict=True)

        rewards = torch.tensor(scores, dtype=torch.float64)
        totals = total_rewards(rewards, weights)
        metrics.add(length_metrics(tried) | reward_metrics(rewards, totals, self.rewards.names, params.n), len(tried))
        for name, value in (entry for share in shares for entry in share.logged):
            metrics.add({name: value})

        advantages = group_advantages(
            rewards, weights, params.n, scale=args.scale_rewards, aggregation=args.multi_objective_aggregation
        )
        samples = [
            Sample.of(attempt, advantage, masked=attempt.truncated and args.mask_truncated_completions)
            for attempt, advantage in zip(tried, advantages.tolist(), strict=True)
        ]
        by_name = dict(zip(self.rewards.names, rewards.T.tolist(), strict=True))
        return Experience(tried, totals, by_name, samples, notes, max(share.reward_seconds for share in shares))

    def _share(self, prompts: list[Prompt], params: SamplingParams, state: TrainerState) -> _Share:
        share = _Share()
        if not prompts:  # An evaluation's last batch may not reach every rank.
            return share
        if self.rollout is None:
            tried = rollout_func.from_engine(self.runtime, prompts, params)
        else:
            tried = rollout_func.from_function(
                self.rollout, self.runtime, prompts, params, with_logprobs=self.args.use_vllm
            )

        extra: dict[str, list[Any]] = defaultdict(list)
        helpers = {
            "trainer_state": state,
            "log_metric": lambda name, value: share.logged.append((name, float(value))),
            "log_extra": lambda column, values: extra[column].extend(values),
        }
        started = time.perf_counter()
        scores = self.rewards.score(tried, helpers).tolist()
        share.reward_seconds = time.perf_counter() - started
        notes = ({name: values[i] for name, values in extra.items() if i < len(values)} for i in range(len(tried)))
        share.rows = list(zip(tried, scores, notes, strict=True))
        return share
