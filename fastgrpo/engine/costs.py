"""What a decode step costs, by a fixed model of the device. Only the ratios between costs are used.

Nothing is timed: the costs decide the batch's shape, the shape decides the rounding, and a run must repeat exactly.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from fastgrpo.engine.cache import KVCache
from fastgrpo.engine.graphs import captured_size
from fastgrpo.kernels.cards import card_of
from fastgrpo.layers.projections import is_4bit
from fastgrpo.patches.fused_gemm import has_fused_gemm

# Measured with SmolLM2-135M on two cores: a step takes as long as this many more inputs would add to it.
CPU_STEP_INPUTS = 16
CPU_DRAWS, GPU_DRAWS = 16, 32  # the widest batches in which drafts may pay

LAYER_SECONDS = 30e-6  # assumed for a layer's launches in a CUDA graph
LOOK_SECONDS, LOOK_SECONDS_PER_ROW = (
    300e-6,
    30e-6,
)  # assumed for reading the tokens and preparing the next batch


class Costs(NamedTuple):
    step: Callable[[int, int], float]  # by its inputs, and their mean length of context
    look: Callable[
        [int], float
    ]  # by the rows. It is how long the device waits while the host looks at their tokens.
    most_draws: int  # in a batch that has drafts


def costs_of(model: PreTrainedModel, cache: KVCache) -> Costs:
    if cache.device.type == "cpu":
        return Costs(lambda inputs, _: CPU_STEP_INPUTS + inputs, lambda _: 0.0, CPU_DRAWS)

    device, dtype, layers, page_bytes = (
        cache.device,
        cache.tensors[0].dtype,
        len(cache.tensors) // 2,
        cache.page_bytes,
    )
    rates = card_of(device).rates
    flops_per_byte = rates.flops / rates.bytes
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    shapes = Counter((layer.out_features, layer.in_features, is_4bit(layer)) for layer in linears)

    @functools.cache
    def product_bytes(size: int) -> float:
        """The bytes of the weights as they are read, or as many as could be read during the arithmetic."""
        total = 0.0
        for (outputs, inputs, quantised), count in shapes.items():
            stays_packed = quantised and has_fused_gemm(device, dtype, size, outputs, inputs, 64)
            total += (
                count
                * outputs
                * inputs
                * max(0.5 if stays_packed else dtype.itemsize, 2 * size / flops_per_byte)
            )
        return total

    def step(inputs: int, context: int) -> float:
        moved = product_bytes(captured_size(inputs)) + inputs * context * page_bytes
        return layers * LAYER_SECONDS + moved / rates.bytes

    return Costs(step, lambda rows: LOOK_SECONDS + rows * LOOK_SECONDS_PER_ROW, GPU_DRAWS)
