"""Inspects a model's LoRA adapters. vLLM can serve only base weights plus plain LoRA."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel


def lora_matrices(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """A and the scaled B of each LoRA layer.

    Several active adapters are concatenated into one of a higher rank.
    """
    matrices = {}
    for name, layer in _lora_layers(model).items():
        active = active_adapters(layer)
        if active and not layer.disable_adapters:
            a = [layer.lora_A[key].weight.detach() for key in active]
            b = [layer.lora_B[key].weight.detach() * layer.scaling[key] for key in active]
            matrices[name] = (torch.cat(a), torch.cat(b, 1))
    return matrices


def highest_rank(model: nn.Module) -> int:
    highest = 0
    for layer in _lora_layers(model).values():
        rank = sum(layer.r[key] for key in active_adapters(layer))
        highest = max(highest, rank)
    return highest


def has_live_adapter(model: nn.Module) -> bool:
    return any(
        isinstance(layer, LoraLayer) and not layer.disable_adapters for layer in model.modules()
    )


@contextmanager
def lively_adapter(model: nn.Module, strength: float) -> Iterator[None]:
    """Make LoRA's B random inside the block.

    A new adapter's B is zero, which would hide a bug in applying it.
    """
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for layer in _lora_layers(model).values():
            for key in active_adapters(layer):
                a = layer.lora_A[key].weight
                b = layer.lora_B[key].weight
                stack.callback(setattr, b, "data", b.data)
                scale = strength / layer.scaling[key]
                noise = torch.randn(b.shape, generator=generator).to(b) * scale
                b.data = noise / a.detach().norm().clamp(min=1e-6)
        yield


def beyond_plain_lora(model: PreTrainedModel) -> str | None:
    """What the adapter does besides adding B A x to linear layers below the head, if anything."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, layer in model.named_modules():
        if hasattr(layer, "original_module"):
            return f"the adapter trains {name} itself"
        if not isinstance(layer, BaseTunerLayer):
            continue
        if layer in ends:
            return f"the adapter is on {name}"
        if not isinstance(layer, LoraLayer) or not type(layer).__name__.startswith("Linear"):
            return f"the adapter on {name} is not LoRA on a linear layer"
        if layer.merged:
            return "the adapter is merged into the weights"
        for key in active_adapters(layer):
            if layer.use_dora.get(key):
                return "the adapter is DoRA"
            if is_variant(layer, key):
                return "the adapter is a variant of LoRA"
    return None


def active_adapters(layer: LoraLayer) -> list[str]:
    return [key for key in layer.active_adapters if key in layer.lora_A]


def is_variant(layer: LoraLayer, key: str) -> bool:
    """Whether this adapter is one of PEFT's variants of LoRA, or has a bias."""
    return key in getattr(layer, "lora_variant", {}) or layer.lora_B[key].bias is not None


def _lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
