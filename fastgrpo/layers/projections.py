"""Extracts the frozen weight and the LoRA matrices from PEFT's and bitsandbytes' linear layers, for our kernels."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from fastgrpo.kernels.layers_torch import FourBit
from fastgrpo.kernels.lora import Projection
from fastgrpo.layers.lora import active_adapters
from fastgrpo.patches.architecture import has_hooks

Adapter = (
    tuple[Tensor, Tensor, float] | tuple[()]
)  # A, B and the scale, if the layer has an adapter


def projection_of(layer: Any) -> Projection | None:
    """Returns None if the layer trains its base weight, or is more than a linear layer with plain LoRA."""
    if (parts := base_and_adapter(layer)) is None:
        return None
    base, adapter = parts
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in base.parameters()):
        return None
    weight = four_bit(base.weight) if is_4bit(base) else base.weight.detach()
    return Projection(weight, base.bias, (base.out_features, base.in_features), *adapter)


def base_and_adapter(layer: Any) -> tuple[Any, Any] | None:
    """The plain or 4-bit base layer and the result of `plain_lora`, or None for any other kind of layer."""
    base, adapter = (
        (layer.base_layer, plain_lora(layer)) if isinstance(layer, LoraLayer) else (layer, ())
    )
    is_plain = (
        adapter is not None and (type(base) is nn.Linear or is_4bit(base)) and is_untouched(base)
    )
    return (base, adapter) if is_plain else None


def plain_lora(layer: Any) -> Adapter | None:
    """Returns (A, B, scale), or () if no adapter is active, or None if the layer does more than add B A x."""
    if (
        not type(layer).__name__.startswith("Linear")
        or layer.merged
        or not is_untouched(layer.base_layer)
    ):
        return None
    active = [] if layer.disable_adapters else active_adapters(layer)
    if len(active) != 1:
        return None if active else ()
    (key,) = active
    a, b, dropout = layer.lora_A[key], layer.lora_B[key], layer.lora_dropout[key]
    is_variant = (
        layer.use_dora.get(key) or key in getattr(layer, "lora_variant", {}) or b.bias is not None
    )
    drops = dropout.training and getattr(dropout, "p", 0)
    return (
        None
        if is_variant or drops or not is_untouched(a, b)
        else (a.weight, b.weight, layer.scaling[key])
    )


def is_untouched(*modules: nn.Module) -> bool:
    """Whether these modules have no hook and no replaced `forward`, so that it is safe not to call them."""
    return not any("forward" in vars(module) or has_hooks(module) for module in modules)


def is_4bit(layer: nn.Module) -> bool:
    state = getattr(vars(layer)["_parameters"].get("weight"), "quant_state", None)
    return (
        type(layer).__name__ == "Linear4bit"
        and state is not None
        and state.shape.numel() % state.blocksize == 0
    )


def four_bit(weight: Any) -> FourBit:
    state = weight.quant_state
    plain = (weight.data.view(torch.uint8).flatten(), state.code, state.blocksize, state.absmax)
    if not state.nested:
        return FourBit(*plain)
    return FourBit(
        *plain, state.state2.blocksize, state.state2.absmax, state.state2.code, state.offset
    )
