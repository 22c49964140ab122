"""Extracts a Llama-like model's weights and norms, if our own decoder computes all that it does."""

from typing import Any, NamedTuple

from torch import nn

from fastgrpo.kernels.epilogues_torch import Norm
from fastgrpo.layers import probes
from fastgrpo.layers.projections import Adapter, base_and_adapter, is_untouched

# In transformers, these families apply no extra scale or cap. They are listed because a probe could
# miss a clamp.
_FAMILIES = ("Llama", "Mistral", "Ministral", "Qwen2", "Qwen3")


class Linear(NamedTuple):
    base: Any  # a plain or 4-bit linear layer
    adapter: Adapter | None


class LayerParts(NamedTuple):
    attention_norm: Norm
    qkv: list[Linear]
    head_norms: tuple[Norm, Norm] | None
    out: Linear
    mlp_norm: Norm
    gate: Linear
    up: Linear
    down: Linear
    gelu: bool


class LlamaParts(NamedTuple):
    """`embeddings`, `rotary` and `head` are called as usual, so they may have adapters or hooks."""

    embeddings: nn.Module
    rotary: nn.Module
    layers: list[LayerParts]
    norm: Norm
    head: nn.Module


class _NotPlainLlama(Exception):
    """A module does more than Llama's, or has a hook or a `forward` that our decoder would skip."""


def is_llama_like(model: Any) -> bool:
    kind = type(model)
    family = kind.__name__.removesuffix("ForCausalLM")
    return kind.__module__.startswith("transformers.") and family in _FAMILIES


def llama_parts(model: Any) -> LlamaParts | None:
    if not is_llama_like(model):
        return None
    try:
        body = _unmodified(model.model, model)
        return LlamaParts(
            layers=[_layer(layer, model) for layer in body.layers],
            embeddings=body.embed_tokens,
            rotary=body.rotary_emb,
            norm=_norm(body.norm),
            head=model.lm_head,
        )
    except _NotPlainLlama:
        return None


def _layer(layer: Any, model: Any) -> LayerParts:
    layer = _unmodified(layer, model)
    attention = _unmodified(layer.self_attn, model)
    mlp = _unmodified(layer.mlp, model)
    gelu = probes.is_gelu(mlp)
    if gelu is None or not probes.has_plain_rotation(attention):
        raise _NotPlainLlama
    head_norms = None
    if hasattr(attention, "q_norm"):
        head_norms = (_norm(attention.q_norm), _norm(attention.k_norm))
    return LayerParts(
        attention_norm=_norm(layer.input_layernorm),
        qkv=[_linear(linear) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)],
        head_norms=head_norms,
        out=_linear(attention.o_proj),
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate=_linear(mlp.gate_proj),
        up=_linear(mlp.up_proj),
        down=_linear(mlp.down_proj),
        gelu=gelu,
    )


def _unmodified(module: Any, model: Any) -> Any:
    if type(module).__module__ != type(model).__module__ or not is_untouched(module):
        raise _NotPlainLlama
    return module


def _norm(module: Any) -> Norm:
    if not is_untouched(module):
        raise _NotPlainLlama
    settings = probes.norm_settings(module)
    if settings is None:
        raise _NotPlainLlama
    return Norm(module.weight, *settings)


def _linear(module: Any) -> Linear:
    parts = base_and_adapter(module)
    if parts is None or not is_untouched(module):
        raise _NotPlainLlama
    return Linear(*parts)
