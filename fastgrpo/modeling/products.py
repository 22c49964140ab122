"""Multiplies by the base weights during decoding, in ways that avoid dequantising a weight for every token.

A 4-bit weight goes through bitsandbytes' fused kernel at the batch sizes for which it has one. For the other sizes it
is dequantised once, into a copy that lasts for one rollout. Layers that share an input can be joined into one product,
which also needs a copy. Copies are made only while they fit in memory, and the model's own weights never change.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgrpo.kernels.backends import layer_code
from fastgrpo.kernels.layers_torch import block_scales
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.modeling.projections import four_bit, is_4bit
from fastgrpo.patches.fused_gemm import has_fused_gemm


@dataclass(frozen=True)
class Budget:
    dtype: torch.dtype
    batch_sizes: Sequence[int]  # every batch size that the rollout may use
    room: int  # the bytes available for copies of weights


class Product:
    """Multiplies one input by the weights of some plain or 4-bit linear layers, and adds their biases."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._layers, self._dtype, self._device = layers, dtype, layers[0].weight.device
        self._widths, self._inputs = [layer.out_features for layer in layers], layers[0].in_features
        self._states = [layer.weight.quant_state for layer in layers if is_4bit(layer)]
        self._dense: Tensor | None = None
        self._packed: tuple[Tensor, Any] | None = None
        self._bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Returns one output for each layer."""
        x = x.to(self._dtype)
        is_fused = self.is_fused(x.numel() // self._inputs)
        if self._dense is not None and not (is_fused and (self._packed or len(self._layers) == 1)):
            return F.linear(x, self._dense, self._bias).split(self._widths, -1)
        if self._packed:
            multiply = importlib.import_module("bitsandbytes").matmul_4bit
            return multiply(x, self._packed[0].t(), self._packed[1], bias=self._bias).split(self._widths, -1)
        return [type(layer).forward(layer, x).to(self._dtype) for layer in self._layers]

    def is_fused(self, rows: int) -> bool:
        """Whether bitsandbytes would take all the layers in one launch, without dequantising them."""
        formats = {(state.quant_type, state.blocksize) for state in self._states}
        if len(self._states) != len(self._layers) or len(formats) != 1:
            return False
        return has_fused_gemm(self._device, self._dtype, rows, sum(self._widths), self._inputs, formats.pop()[1])

    def dequantises(self, rows: int) -> bool:
        return bool(self._states) and self._dense is None and not self.is_fused(rows)

    def make_copies(self, batch_sizes: Sequence[int], room: int) -> int:
        """Make the copies of the weights that would save time and fit in `room` bytes. Returns the bytes left."""
        weights, joins = sum(self._widths) * self._inputs, len(self._layers) > 1
        fused = [self.is_fused(rows) for rows in batch_sizes]
        if (joins or self._states) and not all(fused) and weights * self._dtype.itemsize <= room:
            self._dense = self._dense_copy()
            room -= self._dense.nbytes
        if joins and any(fused) and (size := weights // 2 + 4 * weights // self._states[0].blocksize) <= room:
            self._packed = self._packed_copy()
            room -= size
        if (self._dense is not None or self._packed) and any(layer.bias is not None for layer in self._layers):
            zeros = torch.zeros(max(self._widths), device=self._device)
            biases = [zeros[: layer.out_features] if layer.bias is None else layer.bias for layer in self._layers]
            self._bias = torch.cat([bias.to(self._dtype) for bias in biases])
        return room

    def _dense_copy(self) -> Tensor:
        copy = torch.empty(sum(self._widths), self._inputs, dtype=self._dtype, device=self._device)
        for layer, part in zip(self._layers, copy.split(self._widths), strict=True):
            if is_4bit(layer):
                layer_code(self._device, self._dtype).dequantise(four_bit(layer.weight), part.view(-1))
            else:
                part.copy_(layer.weight)
        return copy

    def _packed_copy(self) -> tuple[Tensor, Any]:
        """Concatenate the 4-bit weights. The scales become fp32, because each layer quantised its own differently."""
        parts, first = [four_bit(layer.weight) for layer in self._layers], self._states[0]
        state = type(first)(
            absmax=torch.cat([block_scales(part) for part in parts]),
            shape=torch.Size((sum(self._widths), self._inputs)),
            code=first.code,
            blocksize=first.blocksize,
            quant_type=first.quant_type,
            dtype=self._dtype,
        )
        return torch.cat([part.packed for part in parts])[:, None], state


def products(families: Sequence[Sequence[Any]], budget: Budget) -> list[Product]:
    """One `Product` per list of layers. Those that would be dequantised at the largest batch get their copies first."""
    made, room, full = [Product(layers, budget.dtype) for layers in families], budget.room, max(budget.batch_sizes)
    for product in sorted(made, key=lambda product: not product.dequantises(full)):
        room = product.make_copies(budget.batch_sizes, room)
    if any(product.dequantises(full) for product in made):
        warn_once(
            "there is too little memory to keep all the 4-bit weights dequantised while sampling, so some are "
            "dequantised at every token, which is slower. Use shorter completions or a smaller model, or free memory."
        )
    return made
