"""Reads one layer's weights out of PEFT's and bitsandbytes' wrappers, without changing them."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from fastgrpo.layers.experts import is_packed
from fastgrpo.layers.packed_experts import dequantised


def base_layer(module: nn.Module) -> nn.Module:
    module = getattr(module, "original_module", None) or module
    if isinstance(module, BaseTunerLayer):
        return module.get_base_layer()
    return module


def is_quantised(module: nn.Module) -> bool:
    weight = getattr(base_layer(module), "weight", None)
    return type(weight).__name__ in ("Params4bit", "Int8Params")


def plain_tensor(layer: Any, name: str) -> Tensor:
    if is_packed(layer, name):
        return dequantised(layer, name)
    tensor = getattr(layer, name)
    if name != "weight" or not is_quantised(layer):
        return tensor.detach()
    if hasattr(tensor, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(tensor.data, tensor.quant_state)
    scales = tensor.SCB
    if scales is None:  # The first forward pass moves them to the layer's state.
        scales = layer.state.SCB
    return tensor.data * scales[:, None] / 127


def adapted_tensor(module: nn.Module, name: str, base: Tensor) -> Tensor | None:
    """The tensor `name` with the active adapters merged in, in fp32. None if none changes it."""
    if isinstance(module, ModulesToSaveWrapper):
        for key in _active(module):
            if key in module.modules_to_save:
                return plain_tensor(module.modules_to_save[key], name).float()
        return None
    if hasattr(module, "token_adapter"):
        return _with_trained_tokens(module.token_adapter, base) if name == "weight" else None
    is_other_tuner = isinstance(module, BaseTunerLayer) and not isinstance(module, LoraLayer)
    if is_other_tuner or hasattr(module, "original_module"):
        raise ValueError(
            f"Only LoRA can be merged, and this adapter has a {type(module).__name__}. Use "
            "save_lora."
        )
    if not isinstance(module, LoraLayer):
        return None
    merged = adapted_tensor(module.base_layer, name, base)
    for key in _active(module):
        if key not in module.r or key in module.merged_adapters:
            continue
        start = base.float() if merged is None else merged
        if name == getattr(module, "parameter_name", "weight"):
            merged = _with_lora(module, key, start)
        elif name == "bias" and key in module.lora_B and module.lora_B[key].bias is not None:
            merged = start + module.lora_B[key].bias * module.scaling[key]
    return merged


def _active(module: BaseTunerLayer | ModulesToSaveWrapper) -> list[str]:
    if module.disable_adapters:
        return []
    if isinstance(module.active_adapter, str):
        return [module.active_adapter]
    return list(module.active_adapter)


def _with_trained_tokens(layer: Any, weight: Tensor) -> Tensor:
    """For `trainable_token_indices`, whose rows replace the weight's own."""
    merged = weight.to(torch.float32, copy=True)
    for key in _active(layer):
        if key in layer.trainable_tokens_delta:
            merged[layer.token_indices[key]] = layer.trainable_tokens_delta[key].float()
    return merged


def _with_lora(layer: LoraLayer, key: str, weight: Tensor) -> Tensor:
    weight = weight + layer.get_delta_weight(key).float()
    if not layer.use_dora.get(key):
        return weight
    # Embeddings and Conv1D are transposed.
    input_dim = 1 if isinstance(layer.get_base_layer(), nn.Linear) else 0
    scales = layer.lora_magnitude_vector[key].weight / weight.norm(dim=input_dim)
    return weight * scales.unsqueeze(input_dim)
