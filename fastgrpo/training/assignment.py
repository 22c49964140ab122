"""`Assignment`: how a trainer's episodes are played and judged. It refuses what cannot be combined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.agents import AgentTask
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.games import Game
from fastgrpo.episodes.prompts import PromptRules, PromptSource, number_of_rows
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.task import InteractiveTask, Task
from fastgrpo.policy.policy import Policy
from fastgrpo.rewards.wrappers import RewardFunction
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.settings.teaching import TeachingSettings
from fastgrpo.training.config import GRPOConfig

_ROWS_LOOKED_AT = 1000


@dataclass(frozen=True)
class Assignment:
    rules: PromptRules
    rewards: Rewards
    has_rewards: bool  # False if a teacher teaches alone

    @classmethod
    def of(
        cls,
        policy: Policy,
        args: GRPOConfig,
        players: Mapping[str, Any],
        functions: Sequence[RewardFunction],
        dataset: Any,
        *,
        has_rollout_func: bool,
        has_teacher: bool,
    ) -> "Assignment":
        """`players` are the trainer's `tools`, `environment_factory`, `environment` and `agent`."""
        template = args.chat_template_kwargs or {}
        limits = EpisodeSettings.of(args)
        task = choose_task(
            policy, template, limits, **players, max_prompt_length=args.max_prompt_length
        )
        has_rewards = bool(functions or task.own_rewards)
        if has_rollout_func:
            _check_rollout_func(args, task)
        _check_turn_discount(args, task)
        _check_hints(args, task, dataset, is_possible=bool(functions) and not has_rollout_func)
        _check_teacher(args, has_teacher=has_teacher, has_rewards=has_rewards)
        if has_teacher and not has_rewards:
            functions = [no_reward]
        rewards = Rewards(functions, args.reward_weights, task.own_rewards)
        return cls(PromptRules(task, tokenises=not has_rollout_func), rewards, has_rewards)

    def sampling(self, args: GRPOConfig, group_size: int) -> SamplingParams:
        """For training. Under a teacher alone, nothing is learned past the tokens that it reads."""
        params = args.sampling_params(group_size)
        if self.has_rewards or not args.teacher_tokens:
            return params
        most = min(args.teacher_tokens, params.max_tokens or args.teacher_tokens)
        return replace(params, max_tokens=most)


def no_reward(completions: Sequence[Any], **_: Any) -> list[None]:
    """Stands in for the reward functions where a teacher teaches alone."""
    return [None] * len(completions)


def _check_rollout_func(args: GRPOConfig, task: Task) -> None:
    """Refuses what would have no effect beside a `rollout_func`."""
    limits = {
        "thinking_budget": args.thinking_budget,
        "max_turns": args.max_turns,
        "max_turn_length": args.max_turn_length,
        "tools, an environment or an agent": isinstance(task, InteractiveTask),
    }
    for name, is_given in limits.items():
        if is_given:
            raise ValueError(
                "A rollout_func samples the episodes itself, so it cannot be combined with "
                f"{name}. Leave one of the two out."
            )


def _check_turn_discount(args: GRPOConfig, task: Task) -> None:
    if args.turn_discount is not None and not isinstance(task, Game | AgentTask):
        raise ValueError(
            "turn_discount needs rewards for single turns, which only environment= and agent= "
            "give. Leave it out."
        )


def _check_hints(args: GRPOConfig, task: Task, dataset: Any, *, is_possible: bool) -> None:
    """`is_possible` is False with a `rollout_func`, or without a reward function."""
    column = args.hint_column
    if column is None:
        return
    if isinstance(task, InteractiveTask) or not is_possible:
        raise ValueError(
            "hint_column is for single answers that a reward function judges, with no tools, "
            "environment, agent or rollout_func. Leave it out, and use a warm start or a teacher."
        )
    if dataset is None or not number_of_rows(dataset):
        return  # A stream cannot be read ahead.
    rows = PromptSource(dataset, PromptRules(task)).dataset
    first = rows[0]
    if not isinstance(first, Mapping):
        return
    if not any(column in rows[index] for index in range(min(len(rows), _ROWS_LOOKED_AT))):
        raise ValueError(
            f"hint_column={column!r} is not in the data, whose columns are {list(first)!r:.300}. "
            "Name the one that has the worked solutions."
        )


def _check_teacher(args: GRPOConfig, *, has_teacher: bool, has_rewards: bool) -> None:
    if not has_teacher:
        defaults = TeachingSettings()
        for name in ("teacher_weight", "teacher_tokens", "offload_teacher"):
            if getattr(args, name) != getattr(defaults, name):
                raise ValueError(f"{name} needs a teacher. Give teacher=, or leave it out.")
    elif not has_rewards:
        for name in ("early_stopping_patience", "flat_group_retries", "skip_flat_prompts"):
            if getattr(args, name):
                raise ValueError(f"{name} needs rewards. Give a reward function, or leave it out.")
