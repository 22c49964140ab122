"""Keeps a mixture's experts in 4 bits.

bitsandbytes quantises only linear layers, and experts are 3-D tensors. Here a weight's parameter
holds its codes, as [experts, outputs, inputs / 2], and its scales are a buffer beside it. The codes
are NF4's, or MXFP4's for a checkpoint that is stored so. The module's `forward` is replaced for
good.
"""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.kernels.experts import matrix_of
from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.layers import experts as stacked
from fastgrpo.patches.experts import adapt_4bit_experts, projection_names

BLOCK = 64  # NF4's weights for each scale
_MXFP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The next eight codes are their negatives.


def can_pack(experts: Any) -> bool:
    input_axis = 1 if experts.is_transposed else 2
    weights = [getattr(experts, name) for name in projection_names(experts)]
    return all(weight.shape[input_axis] % BLOCK == 0 for weight in weights)


def in_nf4(experts: Any, weight: Tensor) -> Stacked:
    """Quantise one expert at a time.

    A scale is its block's largest weight, so the weights' own dtype holds it exactly.
    """
    weight = weight.detach()
    if experts.is_transposed:
        weight = weight.mT
    count, outputs, inputs = weight.shape
    codes = weight.new_empty(count, outputs, inputs // 2, dtype=torch.uint8)
    scales = weight.new_empty(count, outputs, inputs // BLOCK)
    values = weight.new_empty(16).float()
    if weight.is_meta:  # `fastgrpo plan` needs only the shapes.
        return Stacked(codes, scales, values)
    quantise = importlib.import_module("bitsandbytes.functional").quantize_4bit
    for expert in range(count):
        packed, state = quantise(weight[expert].contiguous(), blocksize=BLOCK, quant_type="nf4")
        codes[expert] = packed.view(codes.shape[1:])
        scales[expert] = state.absmax.view(scales.shape[1:])
        values = state.code.clone()
    return Stacked(codes, scales, values)


def from_mxfp4(blocks: Tensor, exponents: Tensor, dtype: torch.dtype) -> Stacked:
    """Convert a checkpoint's MXFP4 weight, without rounding.

    MXFP4 puts a byte's first code in its low half, and its scales are powers of two.
    """
    codes = blocks.flatten(2)
    for own in codes:
        own.copy_(own << 4 | own >> 4)
    values = torch.tensor([*_MXFP4, *(-value for value in _MXFP4)], device=blocks.device)
    return Stacked(codes, exponents.float().sub_(127).exp2_().to(dtype), values)


def install(experts: Any, name: str, matrices: Stacked) -> None:
    setattr(experts, name, nn.Parameter(matrices.weight, requires_grad=False))
    experts.register_buffer(f"{name}_scales", matrices.scales)
    experts.register_buffer("code_values", matrices.values)
    vars(experts)["forward"] = _Forward(experts)


def dequantised(experts: Any, name: str) -> Tensor:
    """The weight in the shape and dtype that transformers would give it."""
    matrices = stacked.matrices(experts, name)
    whole = matrices.scales.new_empty(matrices.shape)
    for expert, own in enumerate(whole):
        own.copy_(matrix_of(matrices, expert, whole.dtype))
    return whole.mT if experts.is_transposed else whole


def has_packed_experts(model: nn.Module) -> bool:
    return any(map(stacked.is_packed, stacked.experts_in(model).values()))


class _Forward:
    """The experts' `forward`.

    Unlike a closure, it can be pickled with its module, and then patches PEFT in the new process.
    """

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts
        adapt_4bit_experts(_stand_in, stacked.forward, _add)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return stacked.forward(self._experts, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self._experts,)


def _stand_in(experts: Any, name: str) -> Tensor | None:
    """A tensor that takes no memory, with the shape and dtype of the unquantised weight."""
    if not stacked.is_packed(experts, name):
        return None
    matrices = stacked.matrices(experts, name)
    empty = matrices.scales.new_empty(()).expand(matrices.shape)
    return empty.mT if experts.is_transposed else empty


def _add(experts: Any, name: str, change: Tensor) -> None:
    """Both projections are quantised again, since they must have the same kind of codes."""
    weights = {own: dequantised(experts, own) for own in projection_names(experts)}
    weights[name].add_(change)
    for own, weight in weights.items():
        install(experts, own, in_nf4(experts, weight))
