"""`ask`: puts one question to a model, with its adapter and without."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import TrainerState

from fastgrpo.engine.params import SamplingParams
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.groups import GroupRunner
from fastgrpo.episodes.prompts import PromptRules, PromptSource
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.episodes.types import Trajectory
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.policy.adapters import warn_if_base_is_changed
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.training.config import extra_sampling
from fastgrpo.training.display import conversation
from fastgrpo.util.text import printable

Chat = Sequence[Mapping[str, Any]]

_LIMITS = ("thinking_budget", "max_turns", "max_turn_length", "max_tool_calling_iterations")


@dataclass(frozen=True, repr=False)
class Answers:
    """`base` is None for a model that has no adapter. With tools, each text has the calls and their results."""

    base: str | None
    trained: str

    def __repr__(self) -> str:
        answers = {"Base model": self.base, "Trained model": self.trained}
        if self.base is None:
            answers = {"Model": self.trained}
        # Each line of an answer is indented, so that none can pass for one of ours.
        return "\n".join(
            f"{who}:\n{textwrap.indent(printable(str(text)), '    ')}"
            for who, text in answers.items()
        )


def ask(model: nn.Module, question: str | Chat, **settings: Any) -> Answers:
    """The trained model's answer beside its base model's: `print(ask(model, "What is 17 * 3?"))`.

    The model is asked as it was in training, with the same system prompt and limits, and takes its likeliest token at
    each step. The keywords `system_prompt`, `max_completion_length`, `temperature`, `image` and `tools` change that.
    """
    asker = Asker(model, **settings)
    chat = [{"role": "user", "content": question}] if isinstance(question, str) else question
    return asker.answers(chat, chat)


@dataclass
class Asker:
    """A setting of None is taken from the run that trained the model."""

    model: nn.Module
    system_prompt: str | None = None
    max_completion_length: int | None = None
    temperature: float = 0.0
    image: Any = None
    tools: Sequence[Tool] | None = None
    environment_factory: Factory | None = None
    _job: Mapping[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self._job = Policy.of(self.model).run.job

    def answers(self, to_the_base: Chat, to_the_trained: Chat) -> Answers:
        """In a conversation, each model goes on from its own earlier answers."""
        if not isinstance(self.model, PeftModel):
            return Answers(None, self._answer(to_the_trained))
        warn_if_base_is_changed(self.model)
        with adapters_disabled(self.model):
            base = self._answer(to_the_base)
        return Answers(base, self._answer(to_the_trained))

    def _answer(self, chat: Chat) -> str:
        policy, job = Policy.of(self.model), self._job
        system = job.get("system_prompt") if self.system_prompt is None else self.system_prompt
        prompt: str | Chat = chat[-1]["content"]
        if policy.tokenizer.chat_template and job.get("chat", True):
            prompt = [
                *[{"role": "system", "content": system}]
                * bool(system and chat[0]["role"] != "system"),
                *chat,
            ]
        limits = EpisodeSettings(**{name: job[name] for name in _LIMITS if name in job})
        task = choose_task(
            policy,
            job.get("chat_template_kwargs") or {},
            limits,
            self.tools,
            self.environment_factory,
            None,
        )
        length = self.max_completion_length or job.get("max_completion_length", 512)
        params = SamplingParams(
            max_tokens=length,
            temperature=self.temperature,
            **extra_sampling(job.get("generation_kwargs")),
        )
        prompts = list(
            PromptSource([{"prompt": prompt, "image": self.image}], PromptRules(task)).once()
        )
        with GroupRunner(policy, Rewards([_unjudged], None), task) as runner:
            ((group,),) = runner.each_batch([prompts], params, TrainerState(), "Answering")
        return _text(group.trajectories[0])


def _unjudged(completions: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def _text(trajectory: Trajectory) -> str:
    if len(trajectory.messages) <= 1:
        return trajectory.text
    return "\n".join(f"{said['role']}: {said['text']}" for said in conversation(trajectory))
