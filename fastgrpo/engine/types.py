"""What an engine takes and gives."""

from dataclasses import dataclass
from typing import Literal

from fastgrpo.engine.params import SamplingParams

TokenIds = tuple[int, ...]
FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Dialogue:
    """Joins the requests of one episode. While it is open, an engine may keep their cache.

    Each request's prompt must begin with all the tokens of the request before it.
    """

    is_open: bool = True


@dataclass(frozen=True)
class Request:
    """Asks for one completion.

    A group is `params.n` requests with the same prompt and consecutive ids.
    """

    id: int
    prompt_ids: TokenIds
    params: SamplingParams
    seed: str  # It fixes the request's random numbers, whatever else runs beside it.
    dialogue: Dialogue | None = None
    # How many tokens at the prompt's end already belong to the message that is being written.
    # They are part of the completion's text, and stop strings are looked for in them too.
    begun: int = 0


@dataclass(frozen=True)
class Completion:
    request_id: int
    token_ids: TokenIds  # with the token that ended it
    text: str
    # At the sampling temperature and before any penalty or filter, as the trainer scores them.
    logprobs: tuple[float, ...]
    finish_reason: FinishReason
    stop_reason: int | str | None  # the stop token or string, and None for EOS
    versions: tuple[int, ...] = ()  # for each token, the `weights_version` that sampled it
