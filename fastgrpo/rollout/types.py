"""What an engine takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from fastgrpo.rollout.params import SamplingParams

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    token_ids: TokenIds  # with the token that ended it
    text: str
    logprobs: tuple[float, ...]  # at the sampling temperature, before any penalty or filter, as the trainer scores them
    finish_reason: Literal["stop", "length"]
    stop_reason: int | str | None  # the stop token or string, and None for EOS


@dataclass(frozen=True)
class Group:
    prompt_ids: TokenIds
    completions: tuple[Completion, ...]


class Engine(Protocol):
    def generate(self, prompts: Sequence[TokenIds], params: SamplingParams, most_rows: int = ...) -> list[Group]:
        """`params.n` completions of each prompt, in order, from the model's weights as they are now.

        At most `most_rows` are in the making at once.
        """
