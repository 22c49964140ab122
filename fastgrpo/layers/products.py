"""Multiplies by the weights during decoding, from copies that are quicker than the model's own.

A 4-bit weight goes through bitsandbytes' fused kernel at the batch sizes for which it has one,
unless a copy is timed to be faster. For the other sizes it is dequantised once, into a copy.
Joining layers that share an input into one product needs a copy too, and so does casting a weight.
Base weights are copied only while they fit in memory, and the model's own weights never change.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgrpo.kernels.backends import layer_code
from fastgrpo.kernels.layers_torch import block_scales
from fastgrpo.kernels.selfcheck import warn_once
from fastgrpo.layers.projections import Adapter, four_bit, is_4bit, rank_of
from fastgrpo.patches.fused_gemm import has_fused_gemm

Call = Callable[[], object]
# Takes a device, a product's shape in words, and a function that prepares the fused and the dense
# way to compute it. Returns whether the dense way is faster.
Race = Callable[[torch.device, str, Callable[[], tuple[Call, Call]]], bool]


@dataclass(frozen=True)
class Budget:
    dtype: torch.dtype
    batch_sizes: Sequence[int]  # every batch size that the rollout may use
    room: int  # the bytes available for copies of weights
    race: Race | None = None  # Without it, a fused kernel is used wherever there is one.


class JoinedAdapters:
    """Copies of the adapters of layers that share an input. One product applies every A."""

    def __init__(self, adapters: Sequence[Adapter | None], dtype: torch.dtype) -> None:
        self._adapters = adapters
        self._ranks = [rank_of(adapter) for adapter in adapters]
        present = [adapter for adapter in adapters if adapter]
        like = present[0].a
        self._a = like.new_empty(sum(self._ranks), like.shape[1], dtype=dtype)
        self.b: list[Tensor | None] = []  # scaled and transposed
        for adapter in adapters:
            b = adapter.b.new_empty(adapter.b.T.shape, dtype=dtype) if adapter else None
            self.b.append(b)
        self.refresh()

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """`x` times each layer's A, [rows, rank]."""
        return (x.to(self._a.dtype) @ self._a.T).split(self._ranks, 1)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self._a, *self.b) if x is not None)

    @property
    def copied(self) -> list[Tensor]:
        """The parameters that a call never reads."""
        parameters = []
        for adapter in self._adapters:
            if adapter:
                parameters += [adapter.a, adapter.b]
        return parameters

    def refresh(self) -> None:
        for adapter, a, b in zip(self._adapters, self._a.split(self._ranks), self.b, strict=True):
            if adapter and b is not None:
                a.copy_(adapter.a)
                b.copy_(adapter.b.T * adapter.scale)


class Product:
    """Multiplies one input by some plain or 4-bit linear layers, and adds their biases."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._layers = layers
        self._dtype = dtype
        self._device = layers[0].weight.device
        self._inputs = layers[0].in_features
        self._widths = [layer.out_features for layer in layers]
        self._joins = len(layers) > 1
        self._states = [layer.weight.quant_state for layer in layers if is_4bit(layer)]
        self._dense: Tensor | None = None
        self._packed: tuple[Tensor, Any] | None = None  # joined 4-bit weights, and their state
        self._bias: Tensor | None = None
        self._faster_dense: set[int] = set()  # batch sizes at which `_dense` beats the fused kernel

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Returns one output for each layer."""
        x = x.to(self._dtype)
        has_one_weight = self._packed is not None or not self._joins
        uses_fused = has_one_weight and self._prefers_fused(x.numel() // self._inputs)
        if self._dense is not None and not uses_fused:
            return F.linear(x, self._dense, self._bias).split(self._widths, -1)
        if self._packed:
            return _fused_product(x, *self._packed, self._bias).split(self._widths, -1)
        return [type(layer).forward(layer, x).to(self._dtype) for layer in self._layers]

    @property
    def nbytes(self) -> int:
        tensors = [self._dense, self._bias]
        if self._packed:
            weight, state = self._packed
            tensors += [weight, state.absmax]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def copied(self) -> list[Tensor]:
        """The parameters that a call never reads."""
        parameters: list[Tensor] = []
        if self._dense is not None:
            for layer in self._layers:
                parameters += layer.parameters()
        return parameters

    def refresh(self) -> None:
        """Write the trainable weights and biases into their copies again."""
        for name, copy in (("weight", self._dense), ("bias", self._bias)):
            if copy is None:
                continue
            for layer, part in zip(self._layers, copy.split(self._widths), strict=True):
                source = getattr(layer, name)
                if source is not None and source.requires_grad:
                    part.copy_(source)

    def is_fused(self, rows: int) -> bool:
        """Whether bitsandbytes would take all the layers in one launch, without dequantising."""
        formats = {(state.quant_type, state.blocksize) for state in self._states}
        if len(self._states) != len(self._layers) or len(formats) != 1:
            return False
        outputs = sum(self._widths)
        block = self._states[0].blocksize
        return has_fused_gemm(self._device, self._dtype, rows, outputs, self._inputs, block)

    def dequantises(self, rows: int) -> bool:
        return bool(self._states) and self._dense is None and not self.is_fused(rows)

    def make_copies(self, batch_sizes: Sequence[int], room: int, race: Race | None = None) -> int:
        """Make the copies that would save time and fit in `room` bytes. Returns the bytes left."""
        weights = sum(self._widths) * self._inputs
        dense_fits = weights * self._dtype.itemsize <= room
        if race and dense_fits:
            fusable = [rows for rows in batch_sizes if self.is_fused(rows)]
            self._faster_dense = {rows for rows in fusable if self._dense_wins(rows, race)}
        fused = [self._prefers_fused(rows) for rows in batch_sizes]

        converts = any(layer.weight.dtype != self._dtype for layer in self._layers)
        dense_saves_work = self._joins or converts or bool(self._states)
        if dense_saves_work and dense_fits and not all(fused):
            self._dense = self._dense_copy()
            room -= self._dense.nbytes

        if self._joins and any(fused):
            # Half a byte for each weight, and an fp32 scale for each block.
            packed_bytes = weights // 2 + 4 * weights // self._states[0].blocksize
            if packed_bytes <= room:
                self._packed = self._packed_copy()
                room -= packed_bytes

        if self._dense is not None or self._packed:
            self._bias = self._bias_copy()
        return room

    def _prefers_fused(self, rows: int) -> bool:
        return self.is_fused(rows) and rows not in self._faster_dense

    def _dense_wins(self, rows: int, race: Race) -> bool:
        def prepare() -> tuple[Call, Call]:
            x = torch.ones(rows, self._inputs, dtype=self._dtype, device=self._device)
            if self._joins:
                packed = self._packed_copy()
            else:
                weight = self._layers[0].weight
                packed = (weight.data, weight.quant_state)
            return partial(_fused_product, x, *packed), partial(F.linear, x, self._dense_copy())

        state = self._states[0]
        form = f"{state.quant_type} in blocks of {state.blocksize}, nested={state.nested}"
        shape = f"{rows} x {self._inputs} x {self._widths} in {self._dtype}, {form}"
        return race(self._device, shape, prepare)

    def _bias_copy(self) -> Tensor | None:
        """The layers' biases side by side, with zeros for a layer that has none."""
        if all(layer.bias is None for layer in self._layers):
            return None
        bias = torch.zeros(sum(self._widths), dtype=self._dtype, device=self._device)
        for layer, part in zip(self._layers, bias.split(self._widths), strict=True):
            if layer.bias is not None:
                part.copy_(layer.bias)
        return bias

    def _dense_copy(self) -> Tensor:
        copy = torch.empty(sum(self._widths), self._inputs, dtype=self._dtype, device=self._device)
        for layer, part in zip(self._layers, copy.split(self._widths), strict=True):
            if is_4bit(layer):
                code = layer_code(self._device, self._dtype)
                code.dequantise(four_bit(layer.weight), part.view(-1))
            else:
                part.copy_(layer.weight)
        return copy

    def _packed_copy(self) -> tuple[Tensor, Any]:
        """Concatenate the 4-bit weights.

        The scales become fp32, because each layer has quantised its own differently.
        """
        parts = [four_bit(layer.weight) for layer in self._layers]
        first = self._states[0]
        state = type(first)(
            absmax=torch.cat([block_scales(part) for part in parts]),
            shape=torch.Size((sum(self._widths), self._inputs)),
            code=first.code,
            blocksize=first.blocksize,
            quant_type=first.quant_type,
            dtype=self._dtype,
        )
        return torch.cat([part.packed for part in parts])[:, None], state


def _fused_product(x: Tensor, packed: Tensor, state: Any, bias: Tensor | None = None) -> Tensor:
    return importlib.import_module("bitsandbytes").matmul_4bit(x, packed.t(), state, bias=bias)


def products(families: Sequence[Sequence[Any]], budget: Budget) -> list[Product]:
    """One `Product` for each list of layers.

    Those that would be dequantised at the largest batch get their copies first.
    """
    made = [Product(layers, budget.dtype) for layers in families]
    largest = max(budget.batch_sizes)
    room = budget.room
    for product in sorted(made, key=lambda product: not product.dequantises(largest)):
        room = product.make_copies(budget.batch_sizes, room, budget.race)
    if any(product.dequantises(largest) for product in made):
        warn_once(
            "there is too little memory to keep all the 4-bit weights dequantised while sampling, "
            "so some are dequantised at every token, which is slower. Use shorter completions or "
            "a smaller model, or free memory."
        )
    return made
