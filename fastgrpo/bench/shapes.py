"""The published sizes of real models, for building them with random weights or on the meta device."""

from typing import Any

from transformers import AutoConfig, PretrainedConfig

_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "tie_word_embeddings", "max_position_embeddings",
)  # fmt: skip
SHAPES: dict[str, tuple[str, tuple[Any, ...]]] = {
    "SmolLM2-135M": ("llama", (49152, 576, 1536, 30, 9, 3, True, 8192)),
    "Qwen2.5-1.5B": ("qwen2", (151936, 1536, 8960, 28, 12, 2, True, 32768)),
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 32, 8, False, 131072)),
}


def config_of(shape: str) -> PretrainedConfig:
    model_type, values = SHAPES[shape]
    return AutoConfig.for_model(model_type, **dict(zip(_FIELDS, values, strict=True)), bos_token_id=1, eos_token_id=2)
