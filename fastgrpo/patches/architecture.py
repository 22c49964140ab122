"""Reads facts about a transformers model for which transformers has no stable public API."""

import copy
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)

from fastgrpo.patches.loading import dtype_keyword


def logit_transform(config: PretrainedConfig) -> tuple[float, float | None]:
    """The scale (Cohere multiplies, Granite divides) and the soft cap (Gemma 2) that follow the head."""
    config = config.get_text_config()
    scale = (
        getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    )
    return scale / (getattr(config, "logits_scaling", None) or 1.0), getattr(
        config, "final_logit_softcapping", None
    )


def layer_configs(config: PretrainedConfig) -> list[Any]:
    """The settings of each layer. In Gemma 4 they differ, and then the model's own config refuses to give them."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * config.num_hidden_layers


def head_size(config: PretrainedConfig) -> int:
    """The largest, if layers differ."""
    layers = layer_configs(config)[: None if getattr(config, "is_heterogeneous", False) else 1]
    return max(
        getattr(each, "head_dim", None) or each.hidden_size // each.num_attention_heads
        for each in layers
    )


def attends(config: PretrainedConfig) -> list[bool]:
    """For each layer, whether it has attention, and not a convolution or a recurrence in its place."""
    kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    return [kind not in ("conv", "linear_attention", "mamba") for kind in kinds]


def has_towers(config: PretrainedConfig) -> bool:
    """Whether the model wraps its language model, beside an encoder for images or sound."""
    return config.get_text_config() is not config


def auto_class(config: PretrainedConfig) -> Any:
    """The class that loads all of a checkpoint. For Qwen3.5, `AutoModelForCausalLM` would leave the tower out."""
    is_text_only = all(name.endswith("ForCausalLM") for name in config.architectures or [""])
    reads_images = (
        has_towers(config)
        and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not is_text_only
    )
    return AutoModelForImageTextToText if reads_images else AutoModelForCausalLM


def hollow_model(config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The unquantised model on `meta`, where tensors have shapes and no memory."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    trusted = (
        {"trust_remote_code": True}
        if type(config).__module__.startswith("transformers_modules")
        else {}
    )
    with torch.device(
        "meta"
    ):  # A config whose class came with the model shows that the user has trusted its code.
        return auto_class(config).from_config(config, **dtype_keyword(dtype), **trusted)


def language_model(model: PreTrainedModel) -> nn.Module:
    """The part that reads tokens. In a text model that is the whole."""
    return (
        (model.get_decoder() or model)
        if has_towers(model.config) and hasattr(model, "get_decoder")
        else model
    )


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = (
        module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)
    )
    return next((list(layers) for layers in lists if len(layers) == count), [])


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules beside the language model and its head: the encoders, and what connects them to it."""
    text, head = language_model(model), model.get_output_embeddings()

    def beside(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if child is not text and any(module is text for module in child.modules()):
                yield from beside(child, f"{prefix}{name}.")
            elif child not in (text, head):
                yield prefix + name, child

    return {} if text is model else dict(beside(model, ""))


def embedding_shape(model: PreTrainedModel) -> torch.Size:
    """The full shape of the embeddings, even under ZeRO-3, which replaces each weight with an empty tensor."""
    weight = model.get_input_embeddings().weight
    return getattr(weight, "ds_shape", weight.shape)


def has_attention_softcap(config: PretrainedConfig) -> bool:
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


def overflows_in_fp16(config: PretrainedConfig) -> bool:
    return "gemma" in config.model_type


def context_limit(config: PretrainedConfig) -> int:
    """The longest sequence that the model supports, or about a million tokens if its config sets no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def checkpoint_tensors(skeleton: PreTrainedModel, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Convert a tensor to its names and layout in a checkpoint. transformers 5 renames and fuses some on loading."""
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        return {name: tensor}
    return importlib.import_module("transformers.core_model_loading").revert_weight_conversion(
        skeleton, {name: tensor}
    )


def rotary_settings(model: PreTrainedModel) -> tuple[dict[str, Any], Tensor]:
    """The rotary embedding's settings, under transformers 5's names, and its frequencies."""
    config = model.config
    settings = dict(
        getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    )
    settings.setdefault("rope_type", settings.get("type", "default"))
    settings.setdefault("rope_theta", getattr(config, "rope_theta", None))
    return settings, model.model.rotary_emb.inv_freq.float().cpu()


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a forward hook. transformers' own output-capturing hooks are ignored: we never use them."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks
    )
