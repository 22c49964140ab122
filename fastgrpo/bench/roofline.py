"""The roofline (the lower bound on a decode step's time on a GPU), and a model of its kernel launches' time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fastgrpo.bench.counter import Launch
from fastgrpo.kernels.cards import T4, Card, Rates
from fastgrpo.patches.architecture import head_size
from fastgrpo.patches.dispatch import stored_tensors
from fastgrpo.policy.memory.footprint import Footprint

LAUNCH_SECONDS = 2e-6  # assumed for each kernel in a CUDA graph, besides its work


CARDS = {
    "T4": T4,
    "V100": Card((7, 0), 80),
    "RTX 4090": Card((8, 9), 128),
    "H100": Card((9, 0), 132),
}


class Bound(NamedTuple):
    bytes: int
    flops: int

    def seconds(self, rates: Rates) -> float:
        """The roofline: the time for the bytes or for the FLOPs, whichever is longer."""
        return max(self.bytes / rates.bytes, self.flops / rates.flops)


def least(
    model: Any, dtype: torch.dtype, rows: int, prompts: int, prompt_length: int, own_length: int
) -> Bound:
    """Decoding a token reads each weight once as it is stored, the adapter in `dtype`, and each cached token once."""
    embeddings, config = model.get_input_embeddings().weight, model.config.get_text_config()
    weights = [
        p
        for p in model.parameters()
        if p is not embeddings or p is model.get_output_embeddings().weight
    ]
    size = sum(
        p.numel() * dtype.itemsize if p.requires_grad else sum(x.nbytes for x in stored_tensors(p))
        for p in weights
    )
    products = sum(getattr(p, "quant_state", p).shape.numel() for p in weights if p.ndim > 1)
    cached = (prompts * prompt_length + rows * own_length) * Footprint(config, dtype).cache_token
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * head_size(config)
    return Bound(size + cached, 2 * rows * (products + attention * (prompt_length + own_length)))


def modelled_seconds(launches: Iterable[Launch], rates: Rates) -> float:
    """Each launch takes as long as its bytes or its arithmetic would at the card's rates, whichever is longer."""
    return sum(
        LAUNCH_SECONDS
        + max(
            x.bytes / rates.bytes,
            x.flops / (rates.flops if x.on_tensor_cores else rates.plain_flops),
        )
        for x in launches
    )
