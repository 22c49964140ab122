"""The one evaluation. The trainer, `evaluate`, the dry run and `ask` all sample through it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.scored import Logged, ScoredGroup
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.types import Prompt
from fastgrpo.util.ranks import Ranks


class Scored(NamedTuple):
    groups: list[ScoredGroup]
    logged: list[Logged]  # what the reward functions gave to `log_metric` meanwhile


def score_prompts(
    source: Source,
    batches: Iterable[Sequence[Prompt]],
    params: SamplingParams,
    title: str | None,
    state: TrainerState | None = None,
    ranks: Ranks | None = None,
) -> Iterator[Scored]:
    """A group for every prompt, from the weights as they are. Each rank samples its share.

    With a `title`, the first rank shows a progress bar.
    """
    ranks = ranks or Ranks()
    own_batches = [ranks.share(batch) for batch in batches]
    title = title if ranks.is_first else None
    for own in source.each_batch(own_batches, params, state or TrainerState(), title):
        shares, logged = zip(*ranks.gather((own, source.pop_logged())), strict=True)
        yield Scored(ranks.joined(shares), list(chain(*logged)))


class PromptScores:
    """One value of each measure for each prompt, so that every prompt counts the same.

    The measures are `reward`, `rewards/NAME`, `episodes/turns` and `episodes/errors`. With a
    `pass_reward` there is `pass@K` too. NaN stands for a prompt that no reward could judge.
    """

    def __init__(self, pass_reward: float | None = None) -> None:
        self._pass_reward = pass_reward
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, groups: Sequence[ScoredGroup]) -> None:
        for group in groups:
            measures = _rewards(group) | _episode_counts(group)
            if self._pass_reward is not None:
                measures |= _pass_rates(group, self._pass_reward)
            for name, value in measures.items():
                self._values[name].append(value)

    def by_prompt(self) -> dict[str, Tensor]:
        return {name: torch.tensor(own, dtype=torch.float64) for name, own in self._values.items()}

    @property
    def rewards(self) -> Tensor:
        return torch.tensor(self._values["reward"], dtype=torch.float64)

    def means(self) -> dict[str, float]:
        """Under the names that a trainer logs. A measure with no value at all is left out."""
        means = {}
        for name, values in self.by_prompt().items():
            key = f"{name}/mean" if name.startswith("rewards/") else name
            if not values.isnan().all():
                means[key] = values.nanmean().item()
        return means


def _rewards(group: ScoredGroup) -> dict[str, float]:
    means = {"reward": group.rewards.nanmean().item()}
    for name, own in group.rewards_by_name.items():
        means[f"rewards/{name}"] = own.nanmean().item()
    return means


def _episode_counts(group: ScoredGroup) -> dict[str, float]:
    interactions = [each.interaction for each in group.trajectories if each.interaction]
    if not interactions:
        return {}
    size = len(group.trajectories)
    return {
        "episodes/turns": sum(each.turns for each in group.trajectories) / size,
        "episodes/errors": sum(bool(each.errors) for each in interactions) / size,
    }


def _pass_rates(group: ScoredGroup, pass_reward: float) -> dict[str, float]:
    """The chance that one of k completions passes the first reward function, without bias."""
    first, *_ = group.rewards_by_name.values()
    size = len(first)
    failures = size - int((first >= pass_reward).sum())
    powers_of_two = [2**power for power in range(size.bit_length())]
    rates = {}
    for k in sorted({*powers_of_two, size}):
        chance = 1 - math.comb(failures, k) / math.comb(size, k)
        rates[f"pass@{k}"] = math.nan if first.isnan().all() else chance
    return rates
