"""The forward pass for decoding: it computes the logits of one new token per row in as few launches as possible.

The function that `decode_forward` returns holds a copy of the current adapter, so it is valid for one rollout only.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.backends import epilogue_code
from fastgrpo.kernels.epilogues_torch import Norm, Projected
from fastgrpo.kernels.layers import rms_norm
from fastgrpo.modeling import forward, layers
from fastgrpo.modeling.llama import LayerParts, Linear, LlamaParts, llama_parts
from fastgrpo.modeling.products import Budget, Product, products
from fastgrpo.modeling.projections import is_4bit, is_untouched

Logits = Callable[[forward.ModelInput], Tensor]


def decode_forward(model: PreTrainedModel, options: Sequence[AttentionOptions], budget: Budget) -> Logits:
    """Build the forward function. `options` holds the attention options that each layer used during prefill."""
    if parts := llama_parts(model):
        return _LlamaDecoder(parts, options, budget)
    quantised = [module for module in model.modules() if is_4bit(module) and is_untouched(module)]
    forwards = layers.for_decoding(model, budget.dtype)
    for layer, product in zip(quantised, products([[layer] for layer in quantised], budget), strict=True):
        forwards[layer] = partial(_only_output, product)

    def logits(inputs: forward.ModelInput) -> Tensor:
        with layers.swapped(forwards):  # The model's own forward pass, with our kernels in the modules that we know.
            return forward.logits(model, inputs)

    return logits


def _only_output(product: Product, x: Tensor) -> Tensor:
    return product(x)[0].to(x.dtype)


class _Projections:
    """Linear layers that share an input. One product applies all their LoRA A matrices. The next kernel applies B."""

    def __init__(self, linears: Sequence[Linear], bases: Sequence[Product], dtype: torch.dtype) -> None:
        self._bases, self._dtype = bases, dtype
        adapters = [linear.adapter for linear in linears]
        self._a = torch.cat([x[0] for x in adapters if x]).to(dtype).T if any(adapters) else None
        self._ranks = [len(x[0]) if x else 0 for x in adapters]
        self._b = [(x[1] * x[2]).to(dtype).T.contiguous() if x else None for x in adapters]

    def __call__(self, x: Tensor) -> list[Projected]:
        x = x.to(self._dtype)
        outputs = [output for product in self._bases for output in product(x)]
        if self._a is None:
            return [Projected(output) for output in outputs]
        return [Projected(*parts) for parts in zip(outputs, (x @ self._a).split(self._ranks, 1), self._b, strict=True)]


class _Layer(NamedTuple):
    qkv: _Projections
    out: _Projections
    gate_up: _Projections
    down: _Projections
    parts: LayerParts
    next_norm: Norm  # the next layer's first, or the model's last
    options: AttentionOptions


class _LlamaDecoder:
    """Decodes a Llama-like model in 15 launches per layer: 9 matrix products, 4 epilogues and 2 for attention.

    The query, key and value weights are concatenated, since the last two alone are too small to keep a GPU busy.
    """

    def __init__(self, parts: LlamaParts, options: Sequence[AttentionOptions], budget: Budget) -> None:
        self._parts, self._dtype = parts, budget.dtype
        families = [
            [linear.base for linear in family]
            for layer in parts.layers
            for family in (layer.qkv, [layer.out], [layer.gate], [layer.up], [layer.down])
        ]
        bases = iter(products(families, budget))

        def projections(*families: Sequence[Linear]) -> _Projections:
            linears = [linear for family in families for linear in family]
            return _Projections(linears, [next(bases) for _ in families], budget.dtype)

        next_norms = [*(layer.attention_norm for layer in parts.layers[1:]), parts.norm]
        self._layers = [
            _Layer(
                projections(layer.qkv), projections([layer.out]), projections([layer.gate], [layer.up]),
                projections([layer.down]), layer, next_norm, asked,
            )
            for layer, next_norm, asked in zip(parts.layers, next_norms, options, strict=True)
        ]  # fmt: skip

    def __call__(self, inputs: forward.ModelInput) -> Tensor:
        parts, attention = self._parts, inputs.attention
        assert attention is not None
        embedded = parts.embeddings(inputs.input_ids)
        cos, sin = (x[:, 0] for x in parts.rotary(embedded, inputs.position_ids))
        code: Any = epilogue_code(embedded.device, self._dtype)
        residual = embedded[:, 0]
        x = rms_norm(residual, *parts.layers[0].attention_norm)
        for layer in self._layers:
            query, key, value = (y[:, :, None] for y in code.rotated(*layer.qkv(x), cos, sin, layer.parts.head_norms))
            attended = attention(query, key, value, layer.options).flatten(1)
            residual, x = code.add_and_norm(residual, *layer.out(attended), layer.parts.mlp_norm)
            hidden = code.gated(*layer.gate_up(x), layer.parts.gelu)
            residual, x = code.add_and_norm(residual, *layer.down(hidden), layer.next_norm)
        return parts.head(x)
