"""Samples tokens in torch, with fixed shapes, no waiting for the device and no sort.

A token is drawn by inverting the cumulative distribution at one uniform number, which each row
takes from its own generator. So a seed gives the same text whatever else is in the batch.
`sampling_triton` must give the same results.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Read as an integer, the bits of an fp32 probability sort as its value does, and stay below 2**30.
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
    """A token for each row, and its log-prob at the temperature, before any penalty or filter.

    `uniforms` is fp64. `seen` marks each row's tokens so far, if there is a repetition penalty.
    """
    logits = logits.float()
    if filters.temperature not in (0, 1):
        logits = logits / filters.temperature
    scores = logits
    if seen is not None:
        penalty = filters.repetition_penalty
        scores = logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty))
    probs = scores.softmax(1)
    tokens = _chosen(scores, probs, filters, uniforms)
    if seen is not None:
        return tokens[:, 0], logits.log_softmax(1).gather(1, tokens)[:, 0]
    # On a CPU, `sum` is more accurate than the sum that `softmax` divided by.
    return tokens[:, 0], (probs.gather(1, tokens)[:, 0] / probs.sum(1)).log()


def _chosen(scores: Tensor, probs: Tensor, filters: Filters, uniforms: Tensor) -> Tensor:
    if filters.temperature == 0:
        return scores.argmax(1, keepdim=True)
    return _drawn(_filtered(probs, filters), uniforms)


def _drawn(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Draws a block of tokens and then a token in it, since a long running sum is slow."""
    padding = -probs.shape[1] % _BLOCK
    padded = F.pad(probs, (0, padding)) if padding else probs
    blocks = padded.unflatten(1, (-1, _BLOCK))
    block, rest = _inverted(blocks.sum(2), uniforms[:, None])
    in_block = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    token, _ = _inverted(in_block, rest)
    return (block * _BLOCK + token).clamp_(max=probs.shape[1] - 1)


def _inverted(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column where each row's running sum passes its share of the total, and how far in."""
    # In fp32 the running sum would stop growing before it reached the rare tokens.
    ends = masses.cumsum(1, dtype=torch.float64)
    wanted = shares.clamp(0, _BELOW_ONE) * ends[:, -1:]
    column = torch.searchsorted(ends, wanted, right=True).clamp_(max=masses.shape[1] - 1)
    return column, 1 - (ends.gather(1, column) - wanted) / masses.gather(1, column)


def _filtered(probs: Tensor, filters: Filters) -> Tensor:
    """Apply top-k, top-p and min-p in that order. Tied tokens are kept or dropped together."""
    likeliest = probs
    if 0 < filters.top_k < probs.shape[1]:
        likeliest = probs.topk(filters.top_k, sorted=False).values
        probs = _zeroed_below(probs, likeliest.amin(1, keepdim=True))
    if filters.top_p < 1:
        probs = _zeroed_below(probs, _nucleus_floor(likeliest, filters.top_p))
    if filters.min_p > 0:
        probs = _zeroed_below(probs, filters.min_p * probs.amax(1, keepdim=True))
    return probs


def _zeroed_below(probs: Tensor, floor: Tensor) -> Tensor:
    mask = probs >= floor
    return probs * mask


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    """The highest threshold that keeps at least `top_p` of the mass, found one bit at a time."""
    wanted = top_p * probs.sum(1, keepdim=True)
    floor = torch.zeros_like(wanted, dtype=torch.int32)
    for bit in reversed(range(PROBABILITY_BITS)):
        higher = floor + (1 << bit)
        kept = _zeroed_below(probs, higher.view(torch.float32)).sum(1, keepdim=True)
        floor = higher.where(kept >= wanted, floor)
    return floor.view(torch.float32)
