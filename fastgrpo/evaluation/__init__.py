"""`evaluate`: is the model better with its adapter than without?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, TrainerState

from fastgrpo.evaluation import intervals
from fastgrpo.evaluation.intervals import Estimate
from fastgrpo.model.runtime import Runtime
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.text import printable
from fastgrpo.training import rollout_func
from fastgrpo.training.advantages import total_rewards
from fastgrpo.training.config import extra_sampling
from fastgrpo.training.prompts import PromptRules, PromptSource
from fastgrpo.training.rewards.functions import Rewards
from fastgrpo.training.rewards.models import Reward, as_functions
from fastgrpo.training.types import Prompt

_ROWS_AT_ONCE = 256


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Estimates by name: `reward`, `rewards/NAME` and `pass@K`. A model with no adapter has only `base`."""

    prompts: int
    num_generations: int
    base: Mapping[str, Estimate]
    adapter: Mapping[str, Estimate]
    change: Mapping[str, Estimate]

    def __repr__(self) -> str:
        columns = {"base": self.base, "adapter": self.adapter, "change": self.change}
        table = [["", *self.base]]
        table += [
            [
                title,
                *(
                    estimate.shown(share=name.startswith("pass@"), signed=title == "change")
                    for name, estimate in found.items()
                ),
            ]
            for title, found in columns.items()
            if found
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in table]
        title = f"{self.prompts:,} prompts, {self.num_generations} completions each, with 95% intervals"
        return printable("\n".join([title, *("   ".join(row).rstrip() for row in zip(*padded, strict=True))]))


def evaluate(
    model: nn.Module,
    reward_funcs: Reward | Sequence[Reward],
    dataset: Iterable[Any],
    *,
    num_generations: int = 4,
    max_completion_length: int = 512,
    temperature: float = 1.0,
    pass_reward: float = 1.0,
    reward_weights: Sequence[float] | None = None,
    generation_kwargs: Mapping[str, Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    processing_class: PreTrainedTokenizerBase | None = None,
    seed: int = 0,
) -> Evaluation:
    """Mean rewards and pass@k on held-out prompts, for the base model and with its adapter.

    A completion passes if the first reward function gives it at least `pass_reward`. Both models sample with the same
    random numbers, which narrows the interval of the change.
    """
    runtime, template = Runtime.of(model, processing_class), chat_template_kwargs or {}
    rewards = Rewards(as_functions(reward_funcs, None, runtime.device, template), reward_weights)
    params = SamplingParams(
        n=num_generations,
        max_tokens=max_completion_length,
        temperature=temperature,
        seed=seed,
        **extra_sampling(generation_kwargs),
    )
    prompts = list(PromptSource(dataset, PromptRules.of(runtime, template)).once())
    params = rollout_func.with_end_of_turn(params, prompts, runtime, template)

    def by_prompt(title: str) -> dict[str, Tensor]:
        scores = _scores(runtime, rewards, prompts, params, title)
        totals = total_rewards(scores.flatten(0, 1), rewards.weights).view(len(prompts), -1)
        values = {"reward": totals.nanmean(1)}
        if len(rewards.names) > 1:
            values |= {f"rewards/{name}": scores[..., i].nanmean(1) for i, name in enumerate(rewards.names)}
        passes = (scores[..., 0] >= pass_reward).sum(1).tolist()
        unjudged = scores[..., 0].isnan().all(1)
        for k in sorted({params.n, *(2**power for power in range(params.n.bit_length()))}):
            chances = [1 - math.comb(params.n - count, k) / math.comb(params.n, k) for count in passes]
            values[f"pass@{k}"] = torch.tensor(chances, dtype=torch.float64).masked_fill(unjudged, math.nan)
        return values

    def estimated(values: Mapping[str, Tensor]) -> dict[str, Estimate]:
        return {
            name: (intervals.share if name.startswith("pass@") else intervals.mean)(v) for name, v in values.items()
        }

    with adapters_disabled(model):
        base = by_prompt("Base model")
    adapter = by_prompt("With the adapter") if isinstance(model, PeftModel) else {}
    change = {name: intervals.mean(values - base[name]) for name, values in adapter.items()}
    return Evaluation(len(prompts), params.n, estimated(base), estimated(adapter), change)


def _scores(runtime: Runtime, rewards: Rewards, prompts: list[Prompt], params: SamplingParams, title: str) -> Tensor:
    """[prompts, completions, functions]."""
    helpers = {"trainer_state": TrainerState(), "log_metric": _ignore, "log_extra": _ignore}
    parts, waiting = [], iter(prompts)
    with tqdm(total=len(prompts), desc=title, unit="prompt", leave=False, delay=2) as bar:
        while batch := list(islice(waiting, max(_ROWS_AT_ONCE // params.n, 1))):
            parts.append(rewards.score(rollout_func.from_engine(runtime, batch, params), helpers))
            bar.update(len(batch))
    return torch.cat(parts).view(len(prompts), params.n, -1)


def _ignore(*_: object, **__: object) -> None:
    pass
