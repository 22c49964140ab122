"""Results in the shape of vLLM's, for `fast_generate`."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastgrpo.engine.types import Completion, TokenIds


@dataclass(frozen=True)
class Logprob:
    logprob: float


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]]
    finish_reason: str
    stop_reason: int | str | None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True


def request_output(
    number: int, prompt: str | None, prompt_ids: TokenIds, group: Sequence[Completion]
) -> RequestOutput:
    outputs = [_completion_output(index, completion) for index, completion in enumerate(group)]
    return RequestOutput(str(number), prompt, list(prompt_ids), outputs)


def _completion_output(index: int, completion: Completion) -> CompletionOutput:
    pairs = zip(completion.token_ids, completion.logprobs, strict=True)
    return CompletionOutput(
        index=index,
        text=completion.text,
        token_ids=list(completion.token_ids),
        cumulative_logprob=sum(completion.logprobs),
        logprobs=[{token: Logprob(logprob)} for token, logprob in pairs],
        finish_reason=completion.finish_reason,
        stop_reason=completion.stop_reason,
    )
