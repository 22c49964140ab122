"""What a decode step costs, by a fixed model of the device. Only the ratios of costs are used.

Nothing is timed: the costs decide the batch's shape, the shape decides the rounding, and a run
must repeat exactly.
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

LAYER_SECONDS = 30e-6  # assumed for a layer's launches in a CUDA graph
SYNC_SECONDS = 300e-6  # assumed for reading the tokens and preparing the next batch
SYNC_SECONDS_PER_ROW = 30e-6


class Costs(NamedTuple):
    step: Callable[[int, int], float]  # one forward pass, by its inputs and their mean context
    sync: Callable[[int], float]  # the device's wait while the host reads tokens, by the rows


def costs_of(model: PreTrainedModel, cache: KVCache) -> Costs:
    if cache.device.type == "cpu":
        # A CPU never waits for the host, so the plan with fewer inputs always wins.
        return Costs(step=lambda inputs, _: inputs, sync=lambda _: 0.0)

    device = cache.device
    dtype = cache.tensors[0].dtype
    layers = len(cache.tensors) // 2
    page_bytes = cache.page_bytes
    rates = card_of(device).rates
    flops_per_byte = rates.flops / rates.bytes
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    shapes = Counter((layer.out_features, layer.in_features, is_4bit(layer)) for layer in linears)

    @functools.cache
    def product_bytes(size: int) -> float:
        """The bytes of weights that are read, or that could be read during the arithmetic."""
        total = 0.0
        for (outputs, inputs, quantised), count in shapes.items():
            stays_packed = quantised and has_fused_gemm(device, dtype, size, outputs, inputs, 64)
            bytes_per_weight = 0.5 if stays_packed else dtype.itemsize
            arithmetic_per_weight = 2 * size / flops_per_byte
            total += count * outputs * inputs * max(bytes_per_weight, arithmetic_per_weight)
        return total

    def step(inputs: int, context: int) -> float:
        moved = product_bytes(captured_size(inputs)) + inputs * context * page_bytes
        return layers * LAYER_SECONDS + moved / rates.bytes

    def sync(rows: int) -> float:
        return SYNC_SECONDS + rows * SYNC_SECONDS_PER_ROW

    return Costs(step, sync)
