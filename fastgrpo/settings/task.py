"""The rewards, tools, environments, agent and teacher that a command names."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fastgrpo.settings.declaring import Trait, option

READY_MADE = (
    "answer_match",
    "json_match",
    "tag_format",
    "length_penalty",
    "unit_tests",
    "llm_judge",
    "reasoning_gym_score",
)
_CODE = Trait.CODE | Trait.EVAL | Trait.CARD


@dataclass
class TaskSettings:
    reward: Annotated[list[str] | None, _CODE] = option(
        None, f"Any of {', '.join(READY_MADE)} and FILE.py:FUNC. By default it follows the data."
    )
    tools: Annotated[list[str] | None, _CODE | Trait.CHAT] = option(
        None, "Functions that the model may call, each as FILE.py:FUNC."
    )
    environment: Annotated[str | None, _CODE | Trait.TASK] = option(
        None, "A text game, as FILE.py:CLASS or textarena:GAME. It needs no --data."
    )
    environment_factory: Annotated[str | None, _CODE | Trait.TASK | Trait.CHAT] = option(
        None, "An environment whose methods are tools, as FILE.py:CLASS."
    )
    agent: Annotated[str | None, _CODE | Trait.TASK] = option(
        None, "A function that calls the model through an OpenAI client, as FILE.py:FUNC."
    )
    agent_command: Annotated[str | None, Trait.CODE | Trait.EVAL | Trait.TASK] = option(
        None, "A program that does so, such as 'node agent.js'. It reads the row from its input."
    )
    teacher: Annotated[str | None, Trait.PATH | Trait.CARD] = option(
        None, "A model with the same vocabulary, towards which each token is pulled."
    )
    eval_episodes: Annotated[int, Field(ge=0), Trait.EVAL] = option(
        100, "How many held-out problems an environment or an agent makes up, without --data."
    )

    @property
    def has_environment(self) -> bool:
        return bool(self.environment or self.environment_factory)

    @property
    def makes_problems(self) -> bool:
        """If so, the job needs neither data nor a reward function."""
        return self.has_environment or bool(self.agent or self.agent_command)
