"""Samples tokens in torch, with fixed shapes, no host synchronisation and no sort. `sampling_triton` must agree.

A token is drawn by inverting the cumulative distribution at one uniform number, which each row takes from its own
generator. So a seed gives the same text whatever else is in the batch.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Read as an integer, the bits of an fp32 probability sort in the same order as its value, and stay below 2**30.
PROBABILITY_BITS = 30
_BLOCK = 128  # It divides the size of most vocabularies.
_BELOW_ONE = 1 - 2**-53


class Filters(NamedTuple):
    """The fields of `SamplingParams` that change the distribution that a token is drawn from."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def sample(
    logits: Tensor, filters: Filters, uniforms: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-prob at the temperature, before any penalty or filter.

    `uniforms` is fp64. `seen` marks each row's tokens so far, if there is a repetition penalty.
    """
    logits = (
        logits.float() if filters.temperature in (0, 1) else logits.float() / filters.temperature
    )
    scores = logits
    if seen is not None:
        penalty = filters.repetition_penalty
        scores = logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty))
    probs = scores.softmax(1)
    tokens = (
        scores.argmax(1, keepdim=True)
        if filters.temperature == 0
        else _drawn(_filtered(probs, filters), uniforms)
    )
    if seen is not None:
        return tokens[:, 0], logits.log_softmax(1).gather(1, tokens)[:, 0]
    # On a CPU, `sum` is more accurate than the sum that `softmax` divided by.
    return tokens[:, 0], (probs.gather(1, tokens)[:, 0] / probs.sum(1)).log()


def _drawn(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Finds the block of tokens and then the token, since a running sum over the whole vocabulary is slow."""
    padding = -probs.shape[1] % _BLOCK
    blocks = (F.pad(probs, (0, padding)) if padding else probs).unflatten(1, (-1, _BLOCK))
    block, rest = _inverted(blocks.sum(2), uniforms[:, None])
    token, _ = _inverted(blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0], rest)
    return (block * _BLOCK + token).clamp_(max=probs.shape[1] - 1)


def _inverted(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each row's running sum passes a share of its total, and the share of that column it takes."""
    # In fp32 the running sum would stop growing before it reached the rare tokens.
    ends = masses.cumsum(1, dtype=torch.float64)
    wanted = shares.clamp(0, _BELOW_ONE) * ends[:, -1:]
    column = torch.searchsorted(ends, wanted, right=True).clamp_(max=masses.shape[1] - 1)
    return column, 1 - (ends.gather(1, column) - wanted) / masses.gather(1, column)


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
        floor = higher.where(
            (probs * (probs >= higher.view(torch.float32))).sum(1, keepdim=True) >= wanted, floor
        )
    return floor.view(torch.float32)
