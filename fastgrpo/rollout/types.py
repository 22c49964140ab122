"""What an engine takes and gives."""

from dataclasses import dataclass
from typing import Literal

from fastgrpo.rollout.params import SamplingParams

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    """Asks for one completion. A group is `params.n` requests with the same prompt and consecutive ids."""

    id: int
    prompt_ids: TokenIds
    params: SamplingParams
    seed: str  # It fixes the request's random numbers, whatever else runs beside it.


@dataclass(frozen=True)
class Completion:
    request_id: int
    token_ids: TokenIds  # with the token that ended it
    text: str
    logprobs: tuple[float, ...]  # at the sampling temperature, before any penalty or filter, as the trainer scores them
    finish_reason: Literal["stop", "length"]
    stop_reason: int | str | None  # the stop token or string, and None for EOS
