"""What an engine takes and gives."""

from dataclasses import dataclass
from typing import Literal

from fastgrpo.engine.params import SamplingParams

TokenIds = tuple[int, ...]


@dataclass(eq=False)
class Dialogue:
    """Joins the requests of one episode. Each one's prompt must begin with all the tokens of the one before.

    While it is open, an engine may keep a turn's cache for the next turn.
    """

    is_open: bool = True


@dataclass(frozen=True)
class Request:
    """Asks for one completion. A group is `params.n` requests with the same prompt and consecutive ids."""

    id: int
    prompt_ids: TokenIds
    params: SamplingParams
    seed: str  # It fixes the request's random numbers, whatever else runs beside it.
    dialogue: Dialogue | None = None
    begun: int = 0  # The prompt's last so many tokens begin the same message, so they count for its text and stops.


@dataclass(frozen=True)
class Completion:
    request_id: int
    token_ids: TokenIds  # with the token that ended it
    text: str
    logprobs: tuple[
        float, ...
    ]  # at the sampling temperature, before any penalty or filter, as the trainer scores them
    finish_reason: Literal["stop", "length"]
    stop_reason: int | str | None  # the stop token or string, and None for EOS
    versions: tuple[int, ...] = ()  # for each token, the engine's `weights_version` that chose it
