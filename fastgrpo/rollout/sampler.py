"""Chooses each row's next token from its logits, as `SamplingParams` asks."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fastgrpo.kernels.backends import sampling_code
from fastgrpo.kernels.sampling_torch import Filters
from fastgrpo.rollout.params import SamplingParams


def sample(logits: Tensor, params: SamplingParams, uniforms: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row. `kernels/sampling_torch.py` describes the arguments."""
    return sampling_code(logits.device, logits.dtype).sample(logits, filters(params), uniforms, seen)


def filters(params: SamplingParams) -> Filters:
    return Filters(params.temperature, params.top_k, params.top_p, params.min_p, params.repetition_penalty)


def seen_mask(seen: Sequence[Collection[int]], vocabulary: int, device: torch.device) -> Tensor:
    places = [row * vocabulary + token for row, ids in enumerate(seen) for token in ids]
    mask = torch.zeros(len(seen) * vocabulary, dtype=torch.bool, device=device)
    return mask.index_fill_(0, torch.tensor(places, dtype=torch.long, device=device), True).view(-1, vocabulary)
