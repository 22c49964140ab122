"""Chooses the task from the arguments of the trainer, or of `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastgrpo.episodes.agents import Agent, AgentTask
from fastgrpo.episodes.games import Game
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.tools import Factory, Tool, ToolUse
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings


def choose_task(
    policy: Policy,
    template_kwargs: Mapping[str, Any],
    settings: EpisodeSettings,
    tools: Sequence[Tool] | None,
    environment_factory: Factory | Mapping[str, Factory] | None,
    environment: Factory | None,
    agent: Agent | None = None,
    max_prompt_length: int | None = None,
) -> Task:
    has_tools = bool(tools) or environment_factory is not None
    if agent is not None:
        if has_tools or environment is not None:
            raise ValueError(
                "agent= runs its own tools and games, so it cannot be combined with tools, "
                "environment_factory or environment. Call those from the agent."
            )
        return AgentTask(agent, policy, template_kwargs, settings, max_prompt_length)
    if has_tools and environment is not None:
        raise ValueError(
            "environment= takes each message of the model's as a move, so it cannot be combined "
            "with tools or environment_factory. To have both, make the move a method of the "
            "environment_factory's class."
        )
    if environment is not None:
        return Game(environment, policy, template_kwargs, settings, max_prompt_length)
    if has_tools:
        return ToolUse(
            tools=tools or (),
            factory=environment_factory,
            policy=policy,
            template_kwargs=template_kwargs,
            settings=settings,
            max_prompt_length=max_prompt_length,
        )
    return Task(policy, template_kwargs, settings, max_prompt_length)
