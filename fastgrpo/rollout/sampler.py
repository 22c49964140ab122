"""From logits to tokens, with fixed shapes, no wait for the host, and no sort.

A token is drawn by inverting the cumulative distribution at one uniform number, which each row takes from its own
generator. So a seed gives the same text whatever else is in the batch.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fastgrpo.rollout.params import SamplingParams

# A probability's bits, read as an integer, rise with it and stay below 2**30.
_PROBABILITY_BITS = 30


def sample(logits: Tensor, params: SamplingParams, uniforms: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-prob at the temperature, before any penalty or filter.

    `uniforms` is fp64. `seen` marks each row's tokens so far, if there is a repetition penalty.
    """
    logits = logits.float() if params.temperature in (0, 1) else logits.float() / params.temperature
    logprobs = scores = logits.log_softmax(1)
    if seen is not None:
        penalty = params.repetition_penalty
        scores = logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty)).log_softmax(1)
    if params.temperature == 0:
        tokens = scores.argmax(1, keepdim=True)
    else:
        # In fp32 the running sum would stop growing before it reached the rare tokens.
        cumulative = _filtered(scores.exp(), params).cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def seen_mask(seen: Sequence[Collection[int]], vocabulary: int, device: torch.device) -> Tensor:
    places = [row * vocabulary + token for row, ids in enumerate(seen) for token in ids]
    mask = torch.zeros(len(seen) * vocabulary, dtype=torch.bool, device=device)
    return mask.index_fill_(0, torch.tensor(places, dtype=torch.long, device=device), True).view(-1, vocabulary)


def _filtered(probs: Tensor, params: SamplingParams) -> Tensor:
    """After top-k, top-p and min-p, in that order. Each is a floor, so tokens that tie are kept or dropped together."""
    likeliest = probs
    if 0 < params.top_k < probs.shape[1]:
        likeliest = probs.topk(params.top_k, sorted=False).values
        probs = probs * (probs >= likeliest.amin(1, keepdim=True))
    if params.top_p < 1:
        probs = probs * (probs >= _nucleus_floor(likeliest, params.top_p))
    if params.min_p > 0:
        probs = probs * (probs >= params.min_p * probs.amax(1, keepdim=True))
    return probs


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    """The highest floor that leaves `top_p` of the mass on or above it, found one bit at a time."""
    wanted = top_p * probs.sum(1, keepdim=True)
    floor = torch.zeros_like(wanted, dtype=torch.int32)
    for bit in reversed(range(_PROBABILITY_BITS)):
        higher = floor + (1 << bit)
        floor = higher.where((probs * (probs >= higher.view(torch.float32))).sum(1, keepdim=True) >= wanted, floor)
    return floor.view(torch.float32)
