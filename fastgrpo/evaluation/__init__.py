"""`evaluate`: is the model better with its adapter than without?"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerState

from fastgrpo.engine.base import MAX_ROWS
from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.groups import GroupRunner
from fastgrpo.episodes.prompts import PromptRules, PromptSource, in_batches
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.reward_models import Reward, as_functions
from fastgrpo.episodes.scored import stacked_rewards, trajectories_of
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.evaluation import intervals
from fastgrpo.evaluation.intervals import Estimate
from fastgrpo.methods import load_lora, using_adapter
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.policy import warm_weights
from fastgrpo.policy.adapters import warn_if_base_is_changed
from fastgrpo.policy.loading import tokenizer_for
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.training.config import extra_sampling
from fastgrpo.util.text import printable


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Estimates by name: `reward`, `rewards/NAME` and `pass@K`. A model with no adapter has only `base`.

    `change` is from the base model to the adapter. After a warm start, `change_by_grpo` is the part that came later.
    """

    prompts: int
    num_generations: int
    base: Mapping[str, Estimate]
    adapter: Mapping[str, Estimate]
    change: Mapping[str, Estimate]
    warm_start: Mapping[str, Estimate] = field(default_factory=dict)
    change_by_grpo: Mapping[str, Estimate] = field(default_factory=dict)

    def __repr__(self) -> str:
        columns = {
            "base": self.base,
            "warm start": self.warm_start,
            "adapter": self.adapter,
            "change": self.change,
        }
        columns["change by GRPO"] = self.change_by_grpo
        table = [["", *self.base]]
        for title, found in columns.items():
            cells = [
                one.shown(share=name.startswith("pass@"), signed="change" in title)
                for name, one in found.items()
            ]
            table += [[title, *cells]] if cells else []
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in table]
        title = (
            f"{self.prompts:,} prompts, {self.num_generations} completions each, with 95% intervals"
        )
        return printable(
            "\n".join([title, *("   ".join(row).rstrip() for row in zip(*padded, strict=True))])
        )


def evaluate(
    model: nn.Module,
    reward_funcs: Reward | Sequence[Reward] | None,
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
    warm_start: str | os.PathLike[str] | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
    environment: Factory | None = None,
    max_turns: int | None = None,
    max_turn_length: int | None = None,
    max_tool_calling_iterations: int | None = None,
    thinking_budget: int | None = None,
    tool_timeout: float | None = 60.0,
    tools_in_threads: bool = True,
    max_concurrent_episodes: int | None = None,
    fetch_images: bool = False,
) -> Evaluation:
    """Mean rewards and pass@k on held-out prompts, for the base model and with its adapter.

    A completion passes if the first reward function gives it at least `pass_reward`. Both models sample with the same
    random numbers, which narrows the interval of the change.

    An adapter that had `fastgrpo.warm_start` is also scored as it was just after that. For one that was warmed up in
    another way, `warm_start` is the folder in which it was saved then. The keywords from `tools` on are the trainer's.
    """
    processing_class = tokenizer_for(model, processing_class)
    policy, template = Policy.of(model, processing_class), chat_template_kwargs or {}
    if processing_class is not None:
        policy = replace(policy, tokenizer=processing_class)
    episodes = EpisodeSettings(
        max_turns,
        max_turn_length,
        max_tool_calling_iterations,
        thinking_budget,
        tool_timeout,
        tools_in_threads,
        max_concurrent_episodes,
        fetch_images,
    )
    episodes.check_budget(max_completion_length)
    task = choose_task(policy, template, episodes, tools, environment_factory, environment)
    rewards = Rewards(
        as_functions(reward_funcs, None, policy.device, template), reward_weights, task.own_rewards
    )
    warmed_up = _warmed_up(model, warm_start)
    params = SamplingParams(
        n=num_generations,
        max_tokens=max_completion_length,
        temperature=temperature,
        seed=seed,
        **extra_sampling(generation_kwargs),
    )
    prompts = list(PromptSource(dataset, PromptRules(task)).once())

    def by_prompt(title: str) -> dict[str, Tensor]:
        batches = in_batches(iter(prompts), max(MAX_ROWS // params.n, 1))
        with GroupRunner(policy, rewards, task) as runner:
            groups = [
                group
                for batch in runner.each_batch(batches, params, TrainerState(), title)
                for group in batch
            ]
        totals, by_name = stacked_rewards(groups)
        values = {"reward": totals.nanmean(1)}
        if len(by_name) > 1:
            values |= {f"rewards/{name}": own.nanmean(1) for name, own in by_name.items()}
        if interactions := [
            each.interaction for each in trajectories_of(groups) if each.interaction
        ]:
            counts = {"turns": [each.turns for each in trajectories_of(groups)]}
            counts["errors"] = [bool(each.errors) for each in interactions]
            values |= {
                f"episodes/{k}": totals.new_tensor(v).view_as(totals).mean(1)
                for k, v in counts.items()
            }
        first = by_name[rewards.names[0]]
        successes = (first >= pass_reward).sum(1).tolist()
        unjudged = first.isnan().all(1)
        for k in sorted({params.n, *(2**power for power in range(params.n.bit_length()))}):
            chances = [
                1 - math.comb(params.n - count, k) / math.comb(params.n, k) for count in successes
            ]
            values[f"pass@{k}"] = torch.tensor(chances, dtype=torch.float64).masked_fill(
                unjudged, math.nan
            )
        return values

    def estimated(values: Mapping[str, Tensor]) -> dict[str, Estimate]:
        return {
            name: (intervals.share if name.startswith("pass@") else intervals.mean)(v)
            for name, v in values.items()
        }

    warn_if_base_is_changed(model)
    with adapters_disabled(model):
        base = by_prompt("Base model")
    adapter = by_prompt("With the adapter") if isinstance(model, PeftModel) else {}
    with warmed_up or nullcontext():
        warm = by_prompt("After the warm start") if warmed_up else {}

    def change_from(before: Mapping[str, Tensor]) -> dict[str, Estimate]:
        return {
            name: intervals.mean(values - before[name])
            for name, values in adapter.items()
            if before
        }

    return Evaluation(
        len(prompts),
        params.n,
        estimated(base),
        estimated(adapter),
        change_from(base),
        estimated(warm),
        change_from(warm),
    )


def _warmed_up(
    model: nn.Module, folder: str | os.PathLike[str] | None
) -> AbstractContextManager[None] | None:
    """A block in which the model is as it was after its warm start, or None if it had none."""
    if folder is not None:
        return using_adapter(model, load_lora(model, folder))
    return warm_weights.applied(model) if warm_weights.are_kept(model) else None
