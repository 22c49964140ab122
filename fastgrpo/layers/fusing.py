"""Swaps our kernels into a model's norms, rotations, MLPs and LoRA layers, inside a `with` block.

A module runs unchanged if `probes.py` does not recognise it, or if another library has replaced its
`forward`. `foreign.py` warns of the latter.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.kernels import layers
from fastgrpo.kernels.lora import lora_linear, lora_mlp
from fastgrpo.layers import experts
from fastgrpo.layers.probes import ROTATION, has_plain_rotation, is_gelu, norm_settings
from fastgrpo.layers.projections import is_untouched, projection_of
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.wrappers import base_model

Forwards = dict[nn.Module, Callable[..., Any]]

# These MLPs compute exactly down(activation(gate(x)) * up(x)). They are listed because a probe
# could miss a clamp.
_GATED_MLPS = {
    "LlamaMLP",
    "MistralMLP",
    "MinistralMLP",
    "Ministral3MLP",
    "Qwen2MLP",
    "Qwen3MLP",
    "Qwen3MoeMLP",
    "Qwen3_5MLP",
    "Qwen3_5MoeMLP",
    "Qwen3VLTextMLP",
    "Qwen4TextMLP",
    "GemmaMLP",
    "Gemma2MLP",
    "Gemma3MLP",
    "Gemma4TextMLP",
    "GraniteMLP",
    "SmolLM3MLP",
}
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # They share an input.


@contextmanager
def swapped(forwards: Forwards) -> Iterator[None]:
    fresh = [module for module in forwards if "forward" not in vars(module)]
    for module in fresh:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in fresh:
            del vars(module)["forward"]


def for_sequences(model: nn.Module, *, stores: bool = False) -> Forwards:
    """The forwards to swap in for whole sequences.

    Call it in the train mode and the grad mode that the model will run in.
    """
    forwards = row_wise(model)
    head = model.get_output_embeddings()  # type: ignore[operator]
    for module in text_modules(model):
        if module in forwards and type(module).__name__ in _GATED_MLPS:
            fused = _fused_mlp(module, stores=stores)
            if fused:
                forwards[module] = fused
        elif module is not head and type(module) is not nn.Linear:
            projection = projection_of(module)
            if projection:
                forwards[module] = partial(lora_linear, projection=projection)
    return forwards


def _fused_mlp(mlp: nn.Module, *, stores: bool) -> Callable[..., Any] | None:
    linears = [mlp.get_submodule(name) for name in ("gate_proj", "up_proj", "down_proj")]
    gate, up, down = map(projection_of, linears)
    if not (gate and up and down and is_untouched(*linears)):
        return None
    return partial(lora_mlp, gate=gate, up=up, down=down, gelu=is_gelu(mlp), stores=stores)


def has_lean_mlp(model: nn.Module) -> bool:
    """Whether training will use the fused MLP, which saves only its input for the backward pass."""
    for name, module in model.named_modules():
        if "lora_dropout" in name and getattr(module, "p", None):
            return False
    with torch.enable_grad():
        forwards = for_sequences(model)
    return any(getattr(forward, "func", None) is lora_mlp for forward in forwards.values())


def families(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The model's modules, in lists of those that take the same input."""
    for parent in text_modules(model):
        children = dict(parent.named_children())
        for names in _SIBLINGS:
            yield [children.pop(name) for name in names if name in children]
        for child in children.values():
            yield [child]


def text_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The language model's modules, without the insides of adapters.

    Vision towers are left alone, since no self-check runs them.
    """
    return _outside_adapters(language_model(base_model(model)))


def _outside_adapters(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not hasattr(module, "base_layer"):
        for child in module.children():
            yield from _outside_adapters(child)


def row_wise(model: nn.Module) -> Forwards:
    """The forwards of the norms, gates, rotations and experts.

    They suit both whole sequences and single tokens.
    """
    forwards: Forwards = {}
    for module in text_modules(model):
        name = type(module).__name__
        if name.endswith("RMSNorm"):
            settings = norm_settings(module)
            if settings:
                forwards[module] = partial(_norm, module, *settings)
        elif name in _GATED_MLPS and is_gelu(module) is not None:
            forwards[module] = partial(_gated, module, is_gelu(module))
        elif name.endswith("Attention") and has_plain_rotation(module):
            forwards[module] = partial(_attention, module, sys.modules[type(module).__module__])
    return forwards | for_experts(model)


def for_experts(model: nn.Module) -> Forwards:
    forwards: Forwards = {}
    for module in text_modules(model):
        if experts.can_take_over(module) and is_untouched(*module.modules()):
            forwards[module] = partial(experts.forward, module)
    return forwards


def _norm(module: Any, eps: float, offset: float, x: Tensor) -> Tensor:
    return layers.rms_norm(x, module.weight, eps, offset)


def _gated(module: Any, gelu: Any, x: Tensor) -> Tensor:
    return module.down_proj(layers.glu(module.gate_proj(x), module.up_proj(x), gelu=gelu))


def _attention(module: nn.Module, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an attention layer with our RoPE, in place of the function in its `source` file."""
    theirs = getattr(source, ROTATION)
    setattr(source, ROTATION, partial(_rotation, theirs))
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        setattr(source, ROTATION, theirs)


def _rotation(theirs: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Our kernel takes only a call with just a query, a key, cosines and sines, for whole heads."""
    extras = (*args[4:], *named.values())
    if len(args) < 4 or any(extra is not None for extra in extras):
        return theirs(*args, **named)
    query, key, cos, sin = args[:4]
    if key is None or query.ndim != 4 or cos.shape[1:] != query.shape[2:]:
        return theirs(*args, **named)
    return layers.rope(query, key, cos, sin)
