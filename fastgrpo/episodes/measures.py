"""`PromptScores`: the figures of an evaluation, from the records of its completions."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from fastgrpo.episodes.records import completions_of
from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.runs.evaluations import by_row, passes
from fastgrpo.runs.records import Completion

Group = Sequence[Completion]
Reading = Callable[[Completion], float | None]  # one of a completion's rewards


@dataclass
class PromptScores:
    """One value of each measure for each prompt, so that every prompt counts the same.

    An episode that met an error, and so got no reward, is a failure. It counts as 0, or as the
    lowest reward of any completion if that is lower. Any other reward of None is left out, and NaN
    stands for a prompt that has only those.
    """

    completions: list[Completion] = field(default_factory=list)

    def add(self, groups: Sequence[ScoredGroup]) -> None:
        for group in groups:
            self.completions += completions_of(group)

    @property
    def rewards(self) -> Tensor:
        return self._by_prompt(lambda completion: completion["reward"])

    def by_prompt(self, pass_reward: float | None = None) -> dict[str, Tensor]:
        """With a `pass_reward` there is `pass@K` too."""
        measures = {"reward": self.rewards}
        for name in self.completions[0]["rewards"]:
            measures[f"rewards/{name}"] = self._by_prompt(_reward_named(name))
        columns = defaultdict(list)
        for group in by_row(self.completions).values():
            values = {} if pass_reward is None else _pass_rates(group, pass_reward)
            for name, value in (values | _shares(group)).items():
                columns[name].append(value)
        return measures | {name: _tensor(values) for name, values in columns.items()}

    def means(self) -> dict[str, float]:
        """Under the names that a trainer logs. A measure with no value at all is left out."""
        means = {}
        for name, values in self.by_prompt().items():
            key = f"{name}/mean" if name.startswith("rewards/") else name
            is_logged_already = name == "cut_off"  # as completions/clipped_ratio
            if not (values.isnan().all() or is_logged_already):
                means[key] = values.nanmean().item()
        return means

    def _by_prompt(self, read: Reading) -> Tensor:
        given = [reward for reward in map(read, self.completions) if reward is not None]
        failure = min([0.0, *given])
        means = []
        for group in by_row(self.completions).values():
            counted = []
            for completion in group:
                reward = read(completion)
                if reward is not None:
                    counted.append(reward)
                elif completion.get("errors"):
                    counted.append(failure)
            means.append(_tensor(counted).mean().item())
        return _tensor(means)


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _reward_named(name: str) -> Reading:
    return lambda completion: completion["rewards"][name]


def _is_unjudged(completion: Completion) -> bool:
    return completion["reward"] is None and not completion.get("errors")


def _shares(group: Group) -> dict[str, float]:
    shares = {
        "cut_off": fmean(completion["truncated"] for completion in group),
        "unjudged": fmean(map(_is_unjudged, group)),
    }
    if "turns" in group[0]:
        shares["episodes/errors"] = fmean(bool(completion["errors"]) for completion in group)
        shares["episodes/turns"] = fmean(completion["turns"] for completion in group)
    return shares


def _pass_rates(group: Group, pass_reward: float) -> dict[str, float]:
    """The chance that one of k completions passes the first reward function, without bias."""
    size = len(group)
    failures = size - sum(passes(completion, pass_reward) for completion in group)
    is_judged = any(each.get("errors") or passes(each, -math.inf) for each in group)
    powers_of_two = [2**power for power in range(size.bit_length())]
    rates = {}
    for k in sorted({*powers_of_two, size}):
        chance = 1 - math.comb(failures, k) / math.comb(size, k)
        rates[f"pass@{k}"] = chance if is_judged else math.nan
    return rates
