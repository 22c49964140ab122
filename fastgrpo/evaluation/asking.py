"""`ask`: puts one question to a model, with its adapter and without."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from peft import PeftModel
from torch import nn

from fastgrpo.engine.params import sampling_of
from fastgrpo.episodes.choice import choose_task
from fastgrpo.episodes.conversation import conversation
from fastgrpo.episodes.prompt_scoring import score_prompts
from fastgrpo.episodes.prompts import PromptRules, PromptSource
from fastgrpo.episodes.reward_calls import Rewards
from fastgrpo.episodes.source import Source
from fastgrpo.episodes.task import Task
from fastgrpo.episodes.tools import Factory, Tool
from fastgrpo.episodes.types import Trajectory
from fastgrpo.patches.adapters import adapters_disabled
from fastgrpo.policy.adapters import warn_if_base_is_changed
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.declaring import declared
from fastgrpo.settings.episodes import EpisodeSettings
from fastgrpo.util.text import printable

Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, repr=False)
class Answers:
    """`base` is None without an adapter. With tools, each text has the calls and their results."""

    base: str | None
    trained: str

    def __repr__(self) -> str:
        if self.base is None:
            return _shown("Model", self.trained)
        return f"{_shown('Base model', self.base)}\n{_shown('Trained model', self.trained)}"


def ask(model: nn.Module, question: str | Chat, **settings: Any) -> Answers:
    """The trained model's answer beside its base model's: `print(ask(model, "What is 17 * 3?"))`.

    The model is asked as it was in training, with the same system prompt and limits, and takes its
    likeliest token at each step. The keywords `system_prompt`, `max_completion_length`,
    `temperature`, `image` and `tools` change that.
    """
    chat = [{"role": "user", "content": question}] if isinstance(question, str) else question
    return Asker(model, **settings).answers(chat, chat)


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

    def __post_init__(self) -> None:
        self._policy = Policy.of(self.model)
        self._job = self._policy.run.job

    def answers(self, to_the_base: Chat, to_the_trained: Chat) -> Answers:
        """In a conversation, each model goes on from its own earlier answers."""
        if not isinstance(self.model, PeftModel):
            return Answers(None, self._answer(to_the_trained))
        warn_if_base_is_changed(self.model)
        with adapters_disabled(self.model):
            base = self._answer(to_the_base)
        return Answers(base, self._answer(to_the_trained))

    def _answer(self, chat: Chat) -> str:
        task = self._task()
        params = sampling_of(self._job, temperature=self.temperature)
        if self.max_completion_length:
            params = replace(params, max_tokens=self.max_completion_length)
        row = {"prompt": self._prompt(chat), "image": self.image}
        prompts = list(PromptSource([row], PromptRules(task)).once())
        with Source(self._policy, Rewards([_unjudged], None), task) as source:
            (scored,) = score_prompts(source, [prompts], params, "Answering")
        return _text(scored.groups[0].trajectories[0])

    def _prompt(self, chat: Chat) -> str | Chat:
        if not (self._policy.tokenizer.chat_template and self._job.get("chat", True)):
            return chat[-1]["content"]
        system = self.system_prompt
        if system is None:
            system = self._job.get("system_prompt")
        if system and chat[0]["role"] != "system":
            return [{"role": "system", "content": system}, *chat]
        return list(chat)

    def _task(self) -> Task:
        names = declared(EpisodeSettings)
        limits = {name: self._job[name] for name in names if name in self._job}
        limits["fetch_images"] = False  # The folder may be a stranger's.
        return choose_task(
            self._policy,
            self._job.get("chat_template_kwargs") or {},
            EpisodeSettings(**limits),
            self.tools,
            self.environment_factory,
            environment=None,
        )


def _shown(who: str, answer: str) -> str:
    """Each line of the answer is indented, so that none can pass for one of ours."""
    return f"{who}:\n{textwrap.indent(printable(answer), '    ')}"


def _unjudged(completions: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def _text(trajectory: Trajectory) -> str:
    if len(trajectory.messages) <= 1:
        return trajectory.text
    return "\n".join(f"{said['role']}: {said['text']}" for said in conversation(trajectory))
