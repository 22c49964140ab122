"""The roofline: the least time that a decode step can take on a device."""

from typing import Any, NamedTuple

import torch

from fastgrpo.kernels.cards import Rates
from fastgrpo.patches.architecture import head_size
from fastgrpo.patches.dispatch import stored_tensors
from fastgrpo.policy.memory.footprint import Footprint


class Bound(NamedTuple):
    bytes: int
    flops: int

    def seconds(self, rates: Rates) -> float:
        """The time for the bytes or for the FLOPs, whichever is longer."""
        return max(self.bytes / rates.bytes, self.flops / rates.flops)


def least(
    model: Any, dtype: torch.dtype, *, rows: int, prompts: int, prompt_length: int, own_length: int
) -> Bound:
    """A step reads each weight as it is stored, the adapter in `dtype`, and each cached token."""
    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    weight_bytes = 0
    multiplied = 0  # the weights in matrices
    for weight in model.parameters():
        if weight is embeddings and weight is not head:
            continue
        if weight.requires_grad:
            weight_bytes += weight.numel() * dtype.itemsize
        else:
            weight_bytes += sum(tensor.nbytes for tensor in stored_tensors(weight))
        if weight.ndim > 1:
            # A 4-bit weight is stored flat, and its state has its real shape.
            multiplied += getattr(weight, "quant_state", weight).shape.numel()

    config = model.config.get_text_config()
    cached_tokens = prompts * prompt_length + rows * own_length
    cache_bytes = cached_tokens * Footprint(config, dtype).cache_token
    per_token_seen = 2 * config.num_hidden_layers * config.num_attention_heads * head_size(config)
    attention = per_token_seen * (prompt_length + own_length)
    return Bound(weight_bytes + cache_bytes, 2 * rows * (multiplied + attention))
