"""The published sizes of real models, for building them without their weights."""

from typing import Any

from transformers import AutoConfig, PretrainedConfig

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
    "max_position_embeddings",
)
SHAPES: dict[str, tuple[str, tuple[Any, ...]]] = {
    "SmolLM2-135M": ("llama", (49152, 576, 1536, 30, 9, 3, True, 8192)),
    "Qwen2.5-1.5B": ("qwen2", (151936, 1536, 8960, 28, 12, 2, True, 32768)),
    "Qwen2.5-7B": ("qwen2", (152064, 3584, 18944, 28, 28, 4, False, 32768)),
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 32, 8, False, 131072)),
    # No such model is published. It has Qwen3.5's layers at about the size of SmolLM2-135M, for
    # timing on a CPU.
    "Qwen3.5-small": ("qwen3_5_text", (49152, 512, 1792, 24, 4, 1, True, 32768)),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8, False, 131072)),
    "Qwen3-30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 48, 32, 4, False, 40960)),
}
_MORE: dict[str, dict[str, Any]] = {
    "Qwen3.5-small": {"head_dim": 128, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "gpt-oss-20b": {
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
    },
    "Qwen3-30B-A3B": {
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}


def config_of(shape: str) -> PretrainedConfig:
    model_type, values = SHAPES[shape]
    settings = dict(zip(_FIELDS, values, strict=True)) | _MORE.get(shape, {})
    return AutoConfig.for_model(model_type, **settings, bos_token_id=1, eos_token_id=2)


def load_config(model: str) -> PretrainedConfig:
    """`model` is one of `SHAPES`, a Hub name or a folder."""
    if model in SHAPES:
        return config_of(model)
    return AutoConfig.from_pretrained(model)
