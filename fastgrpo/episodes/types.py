"""What goes into an episode, and what comes out. The records carry token ids, so nothing is tokenised twice."""

from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastgrpo.engine.types import Request, TokenIds
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.tokens import Messages

Logprobs = tuple[float, ...]
Message = dict[str, Any]
NO_PROMPT = [
    {"role": "user", "content": ""}
]  # for a row that leaves the whole prompt to its environment


@dataclass(frozen=True)
class Prompt:
    """One row of the data set."""

    content: str | Messages
    token_ids: TokenIds  # empty when a rollout_func does the tokenising
    columns: Mapping[str, Any]
    seed: int = 0  # for the environments of this prompt's group


@dataclass
class Interaction:
    """What happened in an episode that has tools or an environment."""

    has_started: bool = True  # False if the environment failed before the model's first turn
    tool_calls: int | None = None  # None in a game
    tool_failures: int = 0
    errors: list[str] = field(default_factory=list)
    environment: Any = None  # the instance, until the reward functions have seen it
    reward: float | None = None  # the environment's own
    last_observation: str = ""  # which ended the game, so the model never read it
    give_back: Callable[[], None] | None = None  # lets another episode use the environment

    def release(self) -> None:
        """Call it when the reward functions have finished. The record can then be sent to other ranks."""
        if self.give_back:
            self.give_back()
        self.environment = self.give_back = None


@dataclass(frozen=True)
class Trajectory(TokenSequence):
    """A finished episode, before its reward. `mask` is True on the tokens that the model wrote."""

    prompt: Prompt
    messages: Messages  # that follow the prompt, each with its role
    truncated: bool
    engine_logprobs: Logprobs | None = (
        None  # of each token, if they are to be compared with the trainer's
    )
    open_thought: str | None = (
        None  # the tag with which the template opened the thought of the last turn
    )
    interaction: Interaction | None = None

    @property
    def text(self) -> str:
        """All that the model wrote, with each turn on a new line."""
        return "\n".join(
            message["content"] for message in self.messages if message["role"] == "assistant"
        )

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


Result = TypeVar("Result")
# Code that reads from top to bottom, and pauses while others run. Where it yields a request, it goes on with the
# engine's completion. Where it yields a future, it goes on with that future's result or exception.
Steps = Generator[Request | Future[Any], Any, Result]
Episode = Steps[Trajectory]  # one rollout under way
