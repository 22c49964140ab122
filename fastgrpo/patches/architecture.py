"""Facts about a transformers model that no stable public name gives."""

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.patches import forward
from fastgrpo.patches.attention import UnsupportedAttention


def is_plain_attention(model: PreTrainedModel) -> bool:
    """Whether tokens meet only in causal attention that we can route. If not, the model is known not to pack."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        kinds - {"full_attention", "sliding_attention"}
        or getattr(model, "_is_stateful", False)
        or not getattr(model, "_supports_attention_backend", True)
    ):
        return False

    windows = []

    def observe(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        windows.append(options.window)
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    try:
        with torch.no_grad():
            forward.logits(
                model, forward.ModelInput(torch.ones(1, 2, dtype=torch.long, device=model.device), attention=observe)
            )
    except UnsupportedAttention:
        return False
    # A model that puts its window only in the mask would pass a self-check shorter than the window.
    slides = "sliding_attention" in kinds if kinds else _has_window(config)
    return bool(windows) and (any(windows) or not slides)


def _has_window(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True))


def logit_transform(config: PretrainedConfig) -> tuple[float, float | None]:
    """The scale (Cohere multiplies, Granite divides) and the soft cap (Gemma 2) that follow the head."""
    config = config.get_text_config()
    scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    return scale / (getattr(config, "logits_scaling", None) or 1.0), getattr(config, "final_logit_softcapping", None)


def head_size(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def embedding_shape(model: PreTrainedModel) -> torch.Size:
    """ZeRO-3 leaves an empty tensor in a weight's place."""
    weight = model.get_input_embeddings().weight
    return getattr(weight, "ds_shape", weight.shape)


def has_attention_softcap(config: PretrainedConfig) -> bool:
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


def overflows_in_fp16(config: PretrainedConfig) -> bool:
    return "gemma" in config.model_type


def context_limit(config: PretrainedConfig) -> int:
    """The model's positions. One that has no such limit gets a million."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20
