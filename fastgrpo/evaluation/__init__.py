"""`evaluate`: is the model better with its adapter than without?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, TrainerState

from fastgrpo.evaluation import intervals
from fastgrpo.evaluation.intervals import Estimate
from fastgrpo.model.adapters import warn_if_base_is_changed
from fastgrpo.model.loading import own_tokenizer
from fastgrpo.model.prepare import prompt_limit
from fastgrpo.model.runtime import Runtime
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.rollout.engine import MAX_ROWS
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.text import printable
from fastgrpo.training.config import extra_sampling
from fastgrpo.training.groups import GroupRunner
from fastgrpo.training.prompts import PromptRules, PromptSource, in_batches
from fastgrpo.training.rewards.functions import Rewards
from fastgrpo.training.rewards.models import Reward, as_functions
from fastgrpo.training.types import ScoredGroup, stacked_rewards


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
        for title, found in columns.items():
            cells = [one.shown(share=name.startswith("pass@"), signed=title == "change") for name, one in found.items()]
            table += [[title, *cells]] if cells else []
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
    if processing_class is None and Runtime.find(model) is None:
        processing_class = own_tokenizer(model)
    runtime, template = Runtime.of(model, processing_class), chat_template_kwargs or {}
    if processing_class is not None:
        runtime = replace(runtime, tokenizer=processing_class)
    rewards = Rewards(as_functions(reward_funcs, None, runtime.device, template), reward_weights)
    params = SamplingParams(
        n=num_generations,
        max_tokens=max_completion_length,
        temperature=temperature,
        seed=seed,
        **extra_sampling(generation_kwargs),
    )
    rules = PromptRules(runtime.tokenizer, template, prompt_limit(runtime.max_seq_length, None))
    prompts = list(PromptSource(dataset, rules).once())

    def by_prompt(title: str) -> dict[str, Tensor]:
        batches, groups = in_batches(iter(prompts), max(MAX_ROWS // params.n, 1)), list[ScoredGroup]()
        bar = tqdm(total=len(prompts), desc=title, unit="prompt", leave=False, delay=2)
        with bar, GroupRunner(runtime, rewards, template) as runner:
            for batch in runner.each_batch(batches, params, TrainerState()):
                groups += batch
                bar.update(len(batch))
        totals, by_name = stacked_rewards(groups)
        values = {"reward": totals.nanmean(1)}
        if len(by_name) > 1:
            values |= {f"rewards/{name}": own.nanmean(1) for name, own in by_name.items()}
        first = by_name[rewards.names[0]]
        successes = (first >= pass_reward).sum(1).tolist()
        unjudged = first.isnan().all(1)
        for k in sorted({params.n, *(2**power for power in range(params.n.bit_length()))}):
            chances = [1 - math.comb(params.n - count, k) / math.comb(params.n, k) for count in successes]
            values[f"pass@{k}"] = torch.tensor(chances, dtype=torch.float64).masked_fill(unjudged, math.nan)
        return values

    def estimated(values: Mapping[str, Tensor]) -> dict[str, Estimate]:
        return {
            name: (intervals.share if name.startswith("pass@") else intervals.mean)(v) for name, v in values.items()
        }

    warn_if_base_is_changed(model)
    with adapters_disabled(model):
        base = by_prompt("Base model")
    adapter = by_prompt("With the adapter") if isinstance(model, PeftModel) else {}
    change = {name: intervals.mean(values - base[name]) for name, values in adapter.items()}
    return Evaluation(len(prompts), params.n, estimated(base), estimated(adapter), change)
