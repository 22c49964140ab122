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
    """The scale and the soft cap that follow the head.

    Cohere multiplies its logits, Granite divides them, and Gemma 2 caps them.
    """
    config = config.get_text_config()
    multiplier = (
        getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    )
    divisor = getattr(config, "logits_scaling", None) or 1.0
    softcap = getattr(config, "final_logit_softcapping", None)
    return multiplier / divisor, softcap


def layer_configs(config: PretrainedConfig) -> list[Any]:
    """Each layer's settings. In Gemma 4 they differ, and the model's own config won't give them."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * config.num_hidden_layers


def head_size(config: PretrainedConfig) -> int:
    """The size of an attention head, or the largest if layers differ."""
    layers = layer_configs(config)
    if not getattr(config, "is_heterogeneous", False):
        layers = layers[:1]
    return max(
        getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        for layer in layers
    )


def attends(config: PretrainedConfig) -> list[bool]:
    """For each layer, whether it has attention, rather than a convolution or a recurrence."""
    kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    return [kind not in ("conv", "linear_attention", "mamba") for kind in kinds]


def has_towers(config: PretrainedConfig) -> bool:
    """Whether the model wraps its language model, beside an encoder for images or sound."""
    return config.get_text_config() is not config


def auto_class(config: PretrainedConfig) -> Any:
    """The class that loads a whole checkpoint. `AutoModelForCausalLM` drops Qwen3.5's tower."""
    is_text_only = all(name.endswith("ForCausalLM") for name in config.architectures or [""])
    reads_images = has_towers(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if reads_images and not is_text_only:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def hollow_model(config: PretrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The unquantised model on `meta`, where tensors have shapes and no memory."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    options: dict[str, Any] = {**dtype_keyword(dtype)}
    # If the config's class came with the model, the user has already trusted the model's code.
    if type(config).__module__.startswith("transformers_modules"):
        options["trust_remote_code"] = True
    with torch.device("meta"):
        return auto_class(config).from_config(config, **options)


def language_model(model: PreTrainedModel) -> nn.Module:
    """The part that reads tokens. For a text model, that is the model itself."""
    if has_towers(model.config) and hasattr(model, "get_decoder"):
        return model.get_decoder() or model
    return model


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    for module in language_model(model).modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    return []


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules beside the language model and its head: the encoders and their projectors."""
    text = language_model(model)
    head = model.get_output_embeddings()
    if text is model:
        return {}

    def beside(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if child is not text and any(module is text for module in child.modules()):
                yield from beside(child, f"{prefix}{name}.")
            elif child not in (text, head):
                yield prefix + name, child

    return dict(beside(model, ""))


def embedding_shape(model: PreTrainedModel) -> torch.Size:
    """The full shape of the embeddings, even under ZeRO-3, which empties each weight."""
    weight = model.get_input_embeddings().weight
    return getattr(weight, "ds_shape", weight.shape)


def has_attention_softcap(config: PretrainedConfig) -> bool:
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


def overflows_in_fp16(config: PretrainedConfig) -> bool:
    return "gemma" in config.model_type


def context_limit(config: PretrainedConfig) -> int:
    """The longest sequence that the model supports, or about a million tokens if it sets none."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def checkpoint_tensors(skeleton: PreTrainedModel, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Convert a tensor to the names and the layout that it has in a checkpoint.

    transformers 5 renames and fuses some tensors as it loads them.
    """
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        return {name: tensor}
    loading = importlib.import_module("transformers.core_model_loading")
    return loading.revert_weight_conversion(skeleton, {name: tensor})


def rope_parameters(config: PretrainedConfig) -> dict[str, Any]:
    """The config's settings for RoPE, which transformers 4 calls `rope_scaling`."""
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def rotary_settings(model: PreTrainedModel) -> tuple[dict[str, Any], Tensor]:
    """The rotary embedding's settings, under transformers 5's names, and its frequencies."""
    config = model.config
    settings = dict(rope_parameters(config))
    settings.setdefault("rope_type", settings.get("type", "default"))
    settings.setdefault("rope_theta", getattr(config, "rope_theta", None))
    return settings, model.model.rotary_emb.inv_freq.float().cpu()


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a forward hook, other than those by which transformers captures outputs.

    Those do not matter, since we never ask for the outputs that they capture.
    """
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks
    )
