"""Chooses each row's next token from its logits, as `SamplingParams` asks."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fastgrpo.engine.params import SamplingParams
from fastgrpo.kernels.backends import sampling_code
from fastgrpo.kernels.sampling_torch import Filters

_NEVER = -6e4  # a logit that fits in fp16


def sample(
    logits: Tensor,
    params: SamplingParams,
    uniforms: Tensor,
    seen: Tensor | None,
    suppressed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row. `kernels/sampling_torch.py` describes the arguments.

    `suppressed` comes from `suppressed_ids`. Like the filters, it changes the draw and not the
    log-prob.
    """
    code = sampling_code(logits.device, logits.dtype)
    if suppressed is None:
        return code.sample(logits, filters(params), uniforms, seen)
    tokens, _ = code.sample(
        logits.index_fill(1, suppressed, _NEVER), filters(params), uniforms, seen
    )
    logprobs = (logits.float() / (params.temperature or 1)).log_softmax(1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


def suppressed_ids(params: SamplingParams, device: torch.device) -> Tensor | None:
    if not params.suppress_tokens:
        return None
    return torch.tensor(params.suppress_tokens, device=device)


def sample_alike(a: SamplingParams, b: SamplingParams) -> bool:
    """Whether rows with these settings can be sampled in one batch."""
    if filters(a) != filters(b):
        return False
    return list(a.suppress_tokens or ()) == list(b.suppress_tokens or ())


def filters(params: SamplingParams) -> Filters:
    return Filters(
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
    )


def seen_mask(seen: Sequence[Collection[int]], vocabulary: int, device: torch.device) -> Tensor:
    """[rows, vocabulary], and true for the tokens that each row has seen."""
    places = []
    for row, ids in enumerate(seen):
        places += [row * vocabulary + token for token in ids]
    mask = torch.zeros(len(seen) * vocabulary, dtype=torch.bool, device=device)
    mask.index_fill_(0, torch.tensor(places, dtype=torch.long, device=device), True)
    return mask.view(-1, vocabulary)
