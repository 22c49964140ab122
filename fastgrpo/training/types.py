"""The records that one step's data flows through. They carry token ids, so nothing is tokenised twice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypedDict

from torch import Tensor

from fastgrpo.model.packing import TokenSequence
from fastgrpo.model.tokens import Messages
from fastgrpo.rollout.types import TokenIds

Logprobs = tuple[float, ...]


@dataclass(frozen=True)
class Prompt:
    """One row of the data set."""

    content: str | Messages
    token_ids: TokenIds  # empty when a rollout_func does the tokenising
    columns: Mapping[str, Any]


class Step(TypedDict):
    """One item of the data loader, and one optimizer step. `Trainer` wants a dict."""

    prompts: list[Prompt]  # of the whole generation batch
    turn: int  # how many steps this generation batch has already served


@dataclass(frozen=True)
class Attempt(TokenSequence):
    """One completion of a prompt, before its reward. `mask` is False on tokens that an environment wrote."""

    prompt: Prompt
    text: str
    truncated: bool
    engine_logprobs: Logprobs | None = None  # of each token, if they are to be compared with the trainer's


@dataclass(frozen=True)
class Sample(TokenSequence):
    """One completion as the loss sees it. The log-probs are of the scored tokens."""

    advantage: float
    engine_logprobs: Logprobs | None = None
    old_logprobs: Logprobs | None = None  # None while the policy is still the one that sampled it
    ref_logprobs: Logprobs | None = None

    @classmethod
    def of(cls, attempt: Attempt, advantage: float, *, masked: bool) -> "Sample":
        mask = (False,) * len(attempt.mask) if masked else attempt.mask
        logprobs = attempt.engine_logprobs and tuple(compress(attempt.engine_logprobs, mask))
        return cls(attempt.prompt_ids, attempt.completion_ids, mask, advantage, logprobs)


@dataclass(frozen=True)
class Experience:
    """One generation batch. Each sequence has an entry for each completion, group after group."""

    attempts: Sequence[Attempt]
    rewards: Tensor  # weighted totals
    rewards_by_name: Mapping[str, Sequence[float]]
    samples: list[Sample]
    notes: Sequence[Mapping[str, Any]]  # what reward functions gave to `log_extra`
    reward_seconds: float


@dataclass(frozen=True)
class Scores:
    """The policy's view of a micro-batch: one value for each scored token."""

    logprobs: Tensor
    entropy: Tensor
    exact_kl: Tensor | None
