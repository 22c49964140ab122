"""Samples tokens in torch, with fixed shapes, no host synchronisation and no sort. `sampling_triton` must agree.

A token is drawn by inverting the cumulative distribution at one uniform number, which each row takes from its own
generator. So a seed gives the same text whatever else is in the batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Read as an integer, the bits of an fp32 probability sort in the same order as its value, and stay below 2**30.
PROBABILITY_BITS = 30


class Filters(NamedTuple):
    """The fields of `SamplingParams` that change the distribution that a token is drawn from."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def sample(logits: Tensor, filters: Filters, uniforms: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-prob at the temperature, before any penalty or filter.

    `uniforms` is fp64. `seen` marks each row's tokens so far, if there is a repetition penalty.
    """
    logits = logits.float() if filters.temperature in (0, 1) else logits.float() / filters.temperature
    logprobs = scores = logits.log_softmax(1)
    if seen is not None:
        penalty = filters.repetition_penalty
        scores = logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty)).log_softmax(1)
    if filters.temperature == 0:
        tokens = scores.argmax(1, keepdim=True)
    else:
        # In fp32 the running sum would stop growing before it reached the rare tokens.
        cumulative = _filtered(scores.exp(), filters).cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _filtered(probs: Tensor, filters: Filters) -> Tensor:
    """Apply top-k, top-p and min-p in that order. Each is a threshold, so tied tokens are kept or dropped together."""
    likeliest = probs
    if 0 < filters.top_k < probs.shape[1]:
        likeliest = probs.topk(filters.top_k, sorted=False).values
        probs = probs * (probs >= likeliest.amin(1, keepdim=True))
    if filters.top_p < 1:
        probs = probs * (probs >= _nucleus_floor(likeliest, filters.top_p))
    if filters.min_p > 0:
        probs = probs * (probs >= filters.min_p * probs.amax(1, keepdim=True))
    return probs


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    """The highest threshold that keeps at least `top_p` of the probability mass, found one bit at a time."""
    wanted = top_p * probs.sum(1, keepdim=True)
    floor = torch.zeros_like(wanted, dtype=torch.int32)
    for bit in reversed(range(PROBABILITY_BITS)):
        higher = floor + (1 << bit)
        floor = higher.where((probs * (probs >= higher.view(torch.float32))).sum(1, keepdim=True) >= wanted, floor)
    return floor.view(torch.float32)
