"""From logits to tokens.

A token is drawn by inverting the cumulative distribution at one uniform number, which each row takes from its own
generator. So a seed gives the same text whatever else is in the batch.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fastgrpo.rollout.params import SamplingParams


def sample(
    logits: Tensor, params: SamplingParams, uniforms: Sequence[float], seen: Sequence[Collection[int]]
) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-prob at the temperature, before any penalty or filter."""
    logits = logits.float()
    scores = logits if params.repetition_penalty == 1 else _penalised(logits, seen, params.repetition_penalty)
    if params.temperature == 0:
        tokens = scores.argmax(1, keepdim=True)
    else:
        # In fp32 the running sum would stop growing before it reached the rare tokens.
        cumulative = sampling_weights(scores, params).cumsum(1, dtype=torch.float64)
        thresholds = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=logits.shape[1] - 1)
    logprobs = (logits / (params.temperature or 1.0)).log_softmax(1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def sampling_weights(scores: Tensor, params: SamplingParams) -> Tensor:
    """Probabilities, up to a factor, after temperature, top-k, top-p and min-p, in that order."""
    probs = (scores / params.temperature).softmax(1)
    top_k = params.top_k if 0 < params.top_k < probs.shape[1] else None
    if top_k or params.top_p < 1:
        kept, ids = probs.topk(top_k) if top_k else probs.sort(descending=True)
        if params.top_p < 1:
            before = kept.cumsum(1) - kept
            kept = kept.masked_fill(before >= params.top_p * kept.sum(1, keepdim=True), 0.0)
        probs = torch.zeros_like(probs).scatter_(1, ids, kept)
    if params.min_p > 0:
        probs = probs.masked_fill(probs < params.min_p * probs.amax(1, keepdim=True), 0.0)
    return probs


def _penalised(logits: Tensor, seen: Sequence[Collection[int]], penalty: float) -> Tensor:
    vocabulary = logits.shape[1]
    places = torch.tensor(
        [row * vocabulary + token for row, ids in enumerate(seen) for token in ids], device=logits.device
    )
    values = logits.take(places)
    return logits.put(places, torch.where(values < 0, values * penalty, values / penalty))
