"""`evaluate`: is the trained model better than its base, and where is it not?"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from fastgrpo.engine.base import MAX_ROWS
from fastgrpo.engine.params import SamplingParams, sampling_of
from fastgrpo.episodes import overlap
from fastgrpo.episodes.agents import Agent
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.measures import PromptScores
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.prompts import PromptRules, PromptSource, in_batches
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.reward_models import Reward, as_functions
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.episodes.types import Prompt
from fastgrpo.evaluation import saved
from fastgrpo.evaluation.breakdown import breakdown, places_by_value
from fastgrpo.evaluation.contestants import Folder, contestants, trained_prompts
from fastgrpo.evaluation.results import EVERYDAY, ByPrompt, Evaluation, estimates_of
from fastgrpo.policy.loading import tokenizer_for
from fastgrpo.policy.policy import Policy
from fastgrpo.rewards.wrappers import name_of
from fastgrpo.settings.catalog import TrainingSettings
from fastgrpo.settings.declaring import Trait, declared, filled, having, with_keywords_of
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.settings.job_file import FROM_PYTHON
from fastgrpo.training import fingerprints
from fastgrpo.training.everyday import base_answers, losses
from fastgrpo.training.metrics import Metrics

SETTINGS = having(Trait.EVAL, declared(TrainingSettings))

_SHOWN_IF_ANY = ("cut_off", "unjudged")
_TITLES = {
    "base": "Base model",
    "adapter": "Trained model",
    "warm_start": "After the warm start",
    "against": "The other model",
}


@with_keywords_of(SETTINGS)
def evaluate(
    model: nn.Module,
    reward_funcs: Reward | Sequence[Reward] | None,
    dataset: Iterable[Any],
    *,
    num_generations: int = 4,
    pass_reward: float = 1.0,
    seed: int = 0,
    by: str | Sequence[str] | None = None,
    against: Folder | nn.Module | None = None,
    warm_start: Folder | None = None,
    everyday: bool = True,
    held_out: bool = True,
    processing_class: PreTrainedTokenizerBase | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: Factory | Mapping[str, Factory] | None = None,
    environment: Factory | None = None,
    agent: Agent | None = None,
    **settings: Any,
) -> Evaluation:
    """Mean rewards and pass@k on held-out prompts, for the base model and the trained one.

    A completion passes if the first reward function gives it at least `pass_reward`. All models
    sample with the same random numbers, which narrows the interval of a change. Prompts that were
    trained on are left out, unless `held_out` is False or there are no others.

    `by` names columns to break the result down by. `against` is another checkpoint, run or model
    to compare with. `everyday` adds the loss on the base model's answers to everyday prompts.

    An adapter that had `fastgrpo.warm_start` is also scored as it was just after that. For one
    that was warmed up in another way, `warm_start` is the folder in which it was saved then.

    The keywords from `tools` on are the trainer's and its config's. Those of the config, such as
    `max_completion_length`, are by default as in the run that trained the model. That run's folder
    gets every completion.
    """
    tokenizer = tokenizer_for(model, processing_class)
    policy = Policy.of(model, tokenizer)
    if tokenizer is not None:
        policy = dataclasses.replace(policy, tokenizer=tokenizer)
    followed = _with_the_runs(settings, policy.run.job)
    params = _sampling(followed, settings, n=num_generations, seed=seed)
    players = (tools, environment_factory, environment, agent)
    task = _task(policy, followed, players)
    task.settings.check_budget(params.max_tokens)
    functions = as_functions(reward_funcs, None, policy.device, task.chat.template_kwargs)
    weights = settings.get("reward_weights", _weights_in_the_run(functions, policy.run.job))
    rewards = Rewards(functions, weights, task.own_rewards)
    models = contestants(model, policy, warm_start, against)

    prompts = list(PromptSource(dataset, PromptRules(task)).once())
    given = len(prompts)
    if held_out and not task.has_environment:
        unseen = _unseen(prompts, policy.run.prompts, trained_prompts(against))
        held_out = bool(unseen)
        prompts = unseen or prompts
    columns = [by] if isinstance(by, str) else by or ()
    places = {column: places_by_value(prompts, column) for column in columns}

    scores: dict[str, PromptScores] = {}
    others: dict[str, dict[str, Tensor]] = {}  # the measures that are not of these prompts
    answers = None
    for name, contestant in models.items():
        with contestant() as own:
            own_task = task if own is policy else _task(own, followed, players)
            own_prompts = prompts if own is policy else _encoded_for(own_task, prompts)
            source = Source(own, rewards, own_task)
            scores[name], others[name] = _scored(source, own_prompts, params, _TITLES[name])
            if everyday and name == "base" and "adapter" in models:
                answers = base_answers(own)
            if answers and answers.samples and _has_the_tokens_of(own, policy):
                others[name][EVERYDAY] = losses(own, answers)

    measures = _measures(scores, pass_reward)
    with_the_others = {name: {**own, **others[name]} for name, own in measures.items()}
    found = Evaluation(
        len(prompts),
        params.n,
        by={column: breakdown(measures, own, params.n) for column, own in places.items()},
        step=policy.run.step or None,
        held_out=held_out,
        left_out=given - len(prompts),
        max_completion_length=params.max_tokens,
        completions={name: own.completions for name, own in scores.items()},
        **estimates_of(with_the_others),
    )
    asked = [prompt.token_ids or overlap.as_row(prompt) for prompt in prompts]
    setup = [asked, rewards.names, weights, vars(params)]
    path = saved.save(found, policy.run, fingerprints.checksum(setup), pass_reward)
    return dataclasses.replace(found, saved_in=path)


def _with_the_runs(given: Mapping[str, Any], job: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in SETTINGS:
            raise TypeError(f"evaluate() got an unexpected keyword argument {name!r}")
    # The run's folder may be a stranger's.
    safe = [name for name, setting in SETTINGS.items() if not setting.has(Trait.NETWORK)]
    return {name: job[name] for name in safe if name in job} | dict(given)


def _sampling(
    settings: Mapping[str, Any], given: Mapping[str, Any], **fixed: Any
) -> SamplingParams:
    """What was `given` also wins over the run's `vllm_sampling_params`."""
    twins = {"max_completion_length": "max_tokens", "temperature": "temperature"}
    fixed |= {twin: given[name] for name, twin in twins.items() if name in given}
    return sampling_of(settings, **fixed)


def _task(policy: Policy, settings: Mapping[str, Any], players: tuple[Any, Any, Any, Any]) -> Task:
    return choose_task(
        policy,
        settings.get("chat_template_kwargs") or {},
        filled(EpisodeSettings, settings),
        *players,
        settings.get("max_prompt_length"),
    )


def _weights_in_the_run(functions: Sequence[Any], job: Mapping[str, Any]) -> list[float] | None:
    """They count only for the run's own reward functions."""
    names = job.get(FROM_PYTHON, {}).get("reward") or job.get("reward")
    return job.get("reward_weights") if names == list(map(name_of, functions)) else None


def _unseen(prompts: Sequence[Prompt], *trained: set[str]) -> list[Prompt]:
    if not any(trained):
        return list(prompts)
    keys = [overlap.keys_of(overlap.as_row(prompt)) for prompt in prompts]
    seen = set(overlap.among(keys, *trained))
    return [prompt for place, prompt in enumerate(prompts) if place not in seen]


def _encoded_for(task: Task, prompts: Sequence[Prompt]) -> list[Prompt]:
    """The same prompts, for a model that may have another tokenizer."""
    rules = PromptRules(task)
    encoded = [rules.read(overlap.as_row(prompt), prompt.seed) for prompt in prompts]
    if any(len(prompt.token_ids) > rules.limit.tokens for prompt in encoded):
        raise ValueError(
            f"For the model to compare with, a prompt is over {rules.limit.setting}. Raise that, "
            "or leave the longest prompts out."
        )
    return encoded


def _has_the_tokens_of(one: Policy, other: Policy) -> bool:
    return one is other or one.tokenizer.get_vocab() == other.tokenizer.get_vocab()


def _scored(
    source: Source, prompts: Sequence[Prompt], params: SamplingParams, title: str
) -> tuple[PromptScores, dict[str, Tensor]]:
    """The scores, and the mean of each number that a reward function gave to `log_metric`."""
    scores = PromptScores()
    metrics = Metrics()
    batches = in_batches(iter(prompts), max(MAX_ROWS // params.n, 1))
    with source:
        for scored in score_prompts(source, batches, params, title):
            scores.add(scored.groups)
            for function, name, value in scored.logged:
                metrics.add({name: value}, len(scored.groups), function)
    means = metrics.pop().items()
    return scores, {f"logged/{name}": torch.tensor([x], dtype=torch.float64) for name, x in means}


def _measures(scores: Mapping[str, PromptScores], pass_reward: float) -> dict[str, ByPrompt]:
    """Without those that would say nothing."""
    measures = {model: own.by_prompt(pass_reward) for model, own in scores.items()}
    dull = [name for name in _SHOWN_IF_ANY if not any(own[name].any() for own in measures.values())]
    by_function = [name for name in measures["base"] if name.startswith("rewards/")]
    if "rewards/agent" in by_function and _is_never_given("rewards/agent", measures):
        by_function.remove("rewards/agent")  # It leaves the judging to the reward functions.
        dull.append("rewards/agent")
    if len(by_function) == 1:  # It would only repeat `reward`.
        dull += by_function
    return {
        model: {name: values for name, values in own.items() if name not in dull}
        for model, own in measures.items()
    }


def _is_never_given(name: str, measures: Mapping[str, ByPrompt]) -> bool:
    return all(own[name].isnan().all() for own in measures.values())
