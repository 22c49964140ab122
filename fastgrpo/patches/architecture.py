"""Reads facts about a transformers model for which transformers has no stable public API."""

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel


def logit_transform(config: PretrainedConfig) -> tuple[float, float | None]:
    """The scale (Cohere multiplies, Granite divides) and the soft cap (Gemma 2) that follow the head."""
    config = config.get_text_config()
    scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    return scale / (getattr(config, "logits_scaling", None) or 1.0), getattr(config, "final_logit_softcapping", None)


def head_size(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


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
    return importlib.import_module("transformers.core_model_loading").revert_weight_conversion(skeleton, {name: tensor})


def rotary_settings(model: PreTrainedModel) -> tuple[dict[str, Any], Tensor]:
    """The rotary embedding's settings, under transformers 5's names, and its frequencies."""
    config = model.config
    settings = dict(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {})
    settings.setdefault("rope_type", settings.get("type", "default"))
    settings.setdefault("rope_theta", getattr(config, "rope_theta", None))
    return settings, model.model.rotary_emb.inv_freq.float().cpu()


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a forward hook. transformers' own output-capturing hooks are ignored: we never use them."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
