"""Extracts the weights and norms of a Llama-like model, if it does nothing that our own decoder would leave out."""

from typing import Any, NamedTuple

from torch import nn

from fastgrpo.kernels.epilogues_torch import Norm
from fastgrpo.layers import fusing
from fastgrpo.layers.projections import Adapter, base_and_adapter, is_untouched

# In transformers, these families apply no extra scale or cap. They are listed because a probe could miss a clamp.
_FAMILIES = ("Llama", "Mistral", "Ministral", "Qwen2", "Qwen3")


class Linear(NamedTuple):
    base: Any  # a plain or 4-bit linear layer
    adapter: Adapter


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
    """`embeddings`, `rotary` and `head` are called as usual, so they may have an adapter or a hook."""

    embeddings: nn.Module
    rotary: nn.Module
    layers: list[LayerParts]
    norm: Norm
    head: nn.Module


class _NotPlainLlama(Exception):
    """A module does more than Llama's does, or has a hook or a replaced `forward` that our decoder would skip."""


def is_llama_like(model: Any) -> bool:
    kind = type(model)
    return (
        kind.__module__.startswith("transformers.")
        and kind.__name__.removesuffix("ForCausalLM") in _FAMILIES
    )


def llama_parts(model: Any) -> LlamaParts | None:
    if not is_llama_like(model):
        return None
    try:
        body = _unmodified(model.model, model)
        read = [_layer(layer, model) for layer in body.layers]
        return LlamaParts(body.embed_tokens, body.rotary_emb, read, _norm(body.norm), model.lm_head)
    except _NotPlainLlama:
        return None


def _layer(layer: Any, model: Any) -> LayerParts:
    attention, mlp = (
        _unmodified(_unmodified(layer, model).self_attn, model),
        _unmodified(layer.mlp, model),
    )
    if (gelu := fusing.is_gelu(mlp)) is None or not fusing.has_plain_rotation(attention):
        raise _NotPlainLlama
    return LayerParts(
        attention_norm=_norm(layer.input_layernorm),
        qkv=[_linear(linear) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)],
        head_norms=(_norm(attention.q_norm), _norm(attention.k_norm))
        if hasattr(attention, "q_norm")
        else None,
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
    if not is_untouched(module) or (settings := fusing.norm_settings(module)) is None:
        raise _NotPlainLlama
    return Norm(module.weight, *settings)


def _linear(module: Any) -> Linear:
    if not is_untouched(module) or (parts := base_and_adapter(module)) is None:
        raise _NotPlainLlama
    return Linear(*parts)
