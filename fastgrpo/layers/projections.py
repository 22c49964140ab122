"""Extracts the frozen weight and the LoRA matrices from PEFT's and bitsandbytes' linear layers."""

from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastgrpo.kernels.layers_torch import FourBit
from fastgrpo.kernels.lora import Projection
from fastgrpo.layers.lora import active_adapters, is_variant
from fastgrpo.patches.architecture import has_hooks


class Adapter(NamedTuple):
    """LoRA adds `scale * x @ a.T @ b.T` to a layer's output."""

    a: Tensor
    b: Tensor
    scale: float


def rank_of(adapter: Adapter | None) -> int:
    return len(adapter.a) if adapter else 0


def projection_of(layer: Any) -> Projection | None:
    """None if the layer trains its base weight, or is more than a linear layer with plain LoRA."""
    parts = base_and_adapter(layer)
    if parts is None:
        return None
    base, adapter = parts
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in base.parameters()):
        return None
    weight = four_bit(base.weight) if is_4bit(base) else base.weight.detach()
    shape = (base.out_features, base.in_features)
    if adapter is None:
        return Projection(weight, base.bias, shape)
    return Projection(weight, base.bias, shape, *adapter)


def base_and_adapter(layer: Any) -> tuple[Any, Adapter | None] | None:
    """The plain or 4-bit base layer and any active adapter, or None for another kind of layer."""
    base = layer
    adapter = None
    if isinstance(layer, LoraLayer):
        if not is_plain_lora(layer):
            return None
        base = layer.base_layer
        adapter = plain_lora(layer)
    is_linear = type(base) is nn.Linear or is_4bit(base)
    if not is_linear or not is_untouched(base):
        return None
    return base, adapter


def is_plain_lora(layer: Any) -> bool:
    """Whether a LoRA layer does no more than add one adapter's B A x to its base layer's output."""
    is_linear = type(layer).__name__.startswith("Linear")
    if not is_linear or layer.merged or not is_untouched(layer.base_layer):
        return False
    active = active_adapters(layer)
    if layer.disable_adapters or not active:
        return True
    if len(active) > 1:
        return False
    key = active[0]
    if layer.use_dora.get(key) or is_variant(layer, key):
        return False
    dropout = layer.lora_dropout[key]
    if dropout.training and getattr(dropout, "p", 0):
        return False
    return is_untouched(layer.lora_A[key], layer.lora_B[key])


def plain_lora(layer: Any) -> Adapter | None:
    """The active adapter of a layer that `is_plain_lora`, if it has one."""
    active = active_adapters(layer)
    if layer.disable_adapters or not active:
        return None
    (key,) = active
    return Adapter(layer.lora_A[key].weight, layer.lora_B[key].weight, layer.scaling[key])


def is_untouched(*modules: nn.Module) -> bool:
    """Whether these modules have no hook and no replaced `forward`, so we need not call them."""
    return not any("forward" in vars(module) or has_hooks(module) for module in modules)


def is_4bit(layer: nn.Module) -> bool:
    if type(layer).__name__ != "Linear4bit":
        return False
    weight = vars(layer)["_parameters"].get("weight")
    state = getattr(weight, "quant_state", None)
    return state is not None and state.shape.numel() % state.blocksize == 0


def four_bit(weight: Any) -> FourBit:
    state = weight.quant_state
    packed = weight.data.view(torch.uint8).flatten()
    if not state.nested:
        return FourBit(packed, state.code, state.blocksize, state.absmax)
    return FourBit(
        packed,
        state.code,
        state.blocksize,
        state.absmax,
        outer_block=state.state2.blocksize,
        outer_scales=state.state2.absmax,
        scale_values=state.state2.code,
        scale_offset=state.offset,
    )
