"""`evaluate`: is the model better with its adapter than without?"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.engine.base import MAX_ROWS
from fastgrpo.engine.params import SamplingParams, extra_sampling
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.prompts import PromptRules, PromptSource, in_batches
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.reward_models import Reward, as_functions
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.evaluation import intervals
from fastgrpo.evaluation.held_out import PromptScores, score_prompts
from fastgrpo.evaluation.intervals import Estimate
from fastgrpo.methods import load_lora, using_adapter
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.policy import warm_weights
from fastgrpo.policy.adapters import warn_if_base_is_changed
from fastgrpo.policy.loading import tokenizer_for
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.declaring import declared, with_keywords_of
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.text import printable

ByPrompt = Mapping[str, Tensor]  # each measure's value for each prompt


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Estimates by name: `reward`, `rewards/NAME` and `pass@K`. Without an adapter, only `base`.

    `change` is from the base model to the adapter. After a warm start, `change_by_grpo` is the
    part that came later.
    """

    prompts: int
    num_generations: int
    base: Mapping[str, Estimate]
    adapter: Mapping[str, Estimate]
    change: Mapping[str, Estimate]
    warm_start: Mapping[str, Estimate] = field(default_factory=dict)
    change_by_grpo: Mapping[str, Estimate] = field(default_factory=dict)

    def __repr__(self) -> str:
        estimates = {
            "base": self.base,
            "warm start": self.warm_start,
            "adapter": self.adapter,
            "change": self.change,
            "change by GRPO": self.change_by_grpo,
        }
        columns = [["", *self.base]]
        for heading, found in estimates.items():
            if found:
                columns.append([heading, *_cells(found, signed="change" in heading)])
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        rows = ["   ".join(row).rstrip() for row in zip(*padded, strict=True)]
        sizes = f"{self.prompts:,} prompts, {self.num_generations} completions each"
        return printable("\n".join([f"{sizes}, with 95% intervals", *rows]))


@with_keywords_of(EpisodeSettings)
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
    **episode_settings: Any,
) -> Evaluation:
    """Mean rewards and pass@k on held-out prompts, for the base model and with its adapter.

    A completion passes if the first reward function gives it at least `pass_reward`. Both models
    sample with the same random numbers, which narrows the interval of the change.

    An adapter that had `fastgrpo.warm_start` is also scored as it was just after that. For one
    that was warmed up in another way, `warm_start` is the folder in which it was saved then.

    The keywords from `tools` on are the trainer's. `episode_settings` are the config's limits of an
    episode, such as `max_turns` and `thinking_budget`.
    """
    limits = _episode_settings(episode_settings)
    limits.check_budget(max_completion_length)
    tokenizer = tokenizer_for(model, processing_class)
    policy = Policy.of(model, tokenizer)
    if tokenizer is not None:
        policy = dataclasses.replace(policy, tokenizer=tokenizer)
    template = chat_template_kwargs or {}
    task = choose_task(policy, template, limits, tools, environment_factory, environment)
    functions = as_functions(reward_funcs, None, policy.device, template)
    rewards = Rewards(functions, reward_weights, task.own_rewards)
    as_warmed_up = _as_warmed_up(model, policy, warm_start)
    params = SamplingParams(
        n=num_generations,
        max_tokens=max_completion_length,
        temperature=temperature,
        seed=seed,
        **extra_sampling(generation_kwargs),
    )
    prompts = list(PromptSource(dataset, PromptRules(task)).once())

    def score(title: str) -> ByPrompt:
        scores = PromptScores(pass_reward)
        batches = in_batches(iter(prompts), max(MAX_ROWS // params.n, 1))
        with Source(policy, rewards, task) as source:
            for scored in score_prompts(source, batches, params, title):
                scores.add(scored.groups)
        by_prompt = scores.by_prompt()
        if len(rewards.names) == 1:  # It would only repeat `reward`.
            del by_prompt[f"rewards/{rewards.names[0]}"]
        return by_prompt

    warn_if_base_is_changed(model)
    with adapters_disabled(model):
        base = score("Base model")
    adapter = score("With the adapter") if isinstance(model, PeftModel) else {}
    warm: ByPrompt = {}
    if as_warmed_up:
        with as_warmed_up:
            warm = score("After the warm start")
    return Evaluation(
        prompts=len(prompts),
        num_generations=params.n,
        base=_estimates(base),
        adapter=_estimates(adapter),
        change=_changes(base, adapter),
        warm_start=_estimates(warm),
        change_by_grpo=_changes(warm, adapter),
    )


def _episode_settings(keywords: Mapping[str, Any]) -> EpisodeSettings:
    for name in keywords:
        if name not in declared(EpisodeSettings):
            raise TypeError(f"evaluate() got an unexpected keyword argument {name!r}")
    return EpisodeSettings(**keywords)


def _as_warmed_up(
    model: nn.Module, policy: Policy, folder: str | os.PathLike[str] | None
) -> AbstractContextManager[None] | None:
    """A block in which the model is as it was after its warm start, or None if it had none."""
    if folder is not None:
        return using_adapter(model, load_lora(model, folder))
    return warm_weights.swapped_in(policy) if warm_weights.are_usable(policy) else None


def _is_share(name: str) -> bool:
    return name.startswith("pass@")


def _estimates(by_prompt: ByPrompt) -> dict[str, Estimate]:
    estimates = {}
    for name, values in by_prompt.items():
        estimates[name] = intervals.share(values) if _is_share(name) else intervals.mean(values)
    return estimates


def _changes(before: ByPrompt, after: ByPrompt) -> dict[str, Estimate]:
    """Paired by prompt. There are none if either model was not scored."""
    if not before:
        return {}
    return {name: intervals.mean(values - before[name]) for name, values in after.items()}


def _cells(estimates: Mapping[str, Estimate], *, signed: bool) -> list[str]:
    return [one.shown(share=_is_share(name), signed=signed) for name, one in estimates.items()]
