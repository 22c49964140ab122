"""What goes into an episode, and what comes out.

The records carry token ids, so nothing is tokenised twice.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, compress
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from fastgrpo.engine.types import Request, TokenIds
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.tokens import Messages
from fastgrpo.util.replies import Reply

Logprobs = tuple[float, ...]
Message = dict[str, Any]
# For a row that leaves the whole prompt to its environment.
NO_PROMPT = [{"role": "user", "content": ""}]


class Hint(NamedTuple):
    """The start of a worked solution, from which the model goes on."""

    token_ids: TokenIds
    text: str
    is_whole: bool  # Only the end of the turn is left to write.


@dataclass(frozen=True)
class Prompt:
    """One row of the data set."""

    content: str | Messages
    token_ids: TokenIds  # empty when a rollout_func does the tokenising
    columns: Mapping[str, Any]
    seed: int = 0  # for the environments of this prompt's group
    hint: Hint | None = None  # It begins every completion of the group.


class CallRecord(NamedTuple):
    """One of an agent's calls to the model."""

    continues: int | None  # the turn whose tokens it went on from
    read: Messages  # those of its messages that are new
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Interaction:
    """What happened in an episode that has tools, an environment or an agent."""

    # False if there is nothing to judge: an agent failed, or an environment before the first turn.
    has_started: bool = True
    has_failed: bool = False  # The environment crashed or hung, so the episode teaches nothing.
    tool_calls: int | None = None  # None in a game
    tool_failures: int = 0
    errors: list[str] = field(default_factory=list)
    environment: Any = None  # the instance, until the reward functions have seen it
    reward: float | None = None  # the environment's or the agent's own
    turn_rewards: list[float] = field(default_factory=list)  # the part of it that each turn earned
    calls: list[CallRecord] | None = None  # an agent's, one for each turn
    last_observation: str = ""  # which ended the game, so the model never read it
    give_back: Callable[[], None] | None = None  # lets another episode use the environment

    def release(self) -> None:
        """Call it when the reward functions have finished. The record can then be pickled."""
        if self.give_back:
            self.give_back()
        self.environment = None
        self.give_back = None


@dataclass(frozen=True)
class SampledSequence(TokenSequence):
    """Tokens that the model read and wrote in one context. `mask` is True on those it wrote."""

    # For each completion token. None if they are not to be compared with the trainer's.
    logprobs: Logprobs | None
    # For each completion token, the version of the weights behind it. A token that the model did
    # not write, such as one of a tool's result, has the version of the token before it.
    versions: tuple[int, ...]
    turns: tuple[int, ...] = ()  # for each completion token, its turn from 0, if that is known


@dataclass(frozen=True)
class Trajectory:
    """A finished episode, before its reward."""

    prompt: Prompt
    messages: Messages  # that follow the prompt, each with its role
    replies: Sequence[Reply]  # one for each turn of the model's
    sequences: Sequence[SampledSequence]  # one or more
    truncated: bool
    interaction: Interaction | None = None

    @property
    def mean_logprob(self) -> float:
        """Over the tokens that the model wrote. It is 0 if the log-probs are not known."""
        logprobs: list[float] = []
        for sequence in self.sequences:
            logprobs += compress(sequence.logprobs or (), sequence.mask)
        return fmean([value for value in logprobs if math.isfinite(value)] or [0.0])

    @property
    def scored(self) -> int:
        """How many tokens the model wrote."""
        return sum(sequence.scored for sequence in self.sequences)

    @property
    def completion_ids(self) -> TokenIds:
        return tuple(chain.from_iterable(sequence.completion_ids for sequence in self.sequences))

    @property
    def text(self) -> str:
        """The content of the model's messages, each on a new line."""
        own = [message for message in self.messages if message["role"] == "assistant"]
        return "\n".join(message["content"] for message in own)

    @property
    def turns(self) -> int:
        return len(self.replies)


class Branch(NamedTuple):
    """Sampling that goes on beside the episode that starts it. Its steps yield only requests."""

    steps: "Steps[Any]"
    # It gets all the tokens so far, with the prompt, after each step of the engine.
    on_tokens: Callable[[TokenIds], None] | None = None


Result = TypeVar("Result")
# Code that reads from top to bottom, and pauses while other episodes run. Where it yields a
# request, it goes on with the engine's completion. Where it yields a future, it goes on with that
# future's result or exception. Where it yields a branch, it goes on at once with a future of the
# branch's result, which it may cancel.
Steps = Generator[Request | Future[Any] | Branch, Any, Result]
Episode = Steps[Trajectory]  # one rollout under way
