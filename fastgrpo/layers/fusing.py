"""Swaps our kernels into a model's norms, rotary embeddings, MLPs and LoRA layers, inside a `with` block.

A norm, rotation or activation is recognised by comparing its output with ours on a small random input, the probe. A
module that differs, or whose `forward` another library has replaced, runs unchanged. `foreign.py` warns of the latter.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgrpo.kernels import layers, layers_torch
from fastgrpo.kernels.lora import lora_linear, lora_mlp
from fastgrpo.layers import experts
from fastgrpo.layers.projections import is_untouched, projection_of
from fastgrpo.patches.architecture import language_model
from fastgrpo.patches.wrappers import base_model

Forwards = dict[nn.Module, Callable[..., Any]]

# These MLPs compute exactly down(activation(gate(x)) * up(x)). They are listed because a probe could miss a clamp.
_GATED = {
    f"{family}MLP"
    for family in (
        "Llama",
        "Mistral",
        "Ministral",
        "Ministral3",
        "Qwen2",
        "Qwen3",
        "Qwen3Moe",
        "Qwen3_5",
        "Qwen3_5Moe",
        "Qwen3VLText",
        "Qwen4Text",
        "Gemma",
        "Gemma2",
        "Gemma3",
        "Gemma4Text",
        "Granite",
        "SmolLM3",
    )
}
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
ROTATION = "apply_rotary_pos_emb"
_WIDEST_NORM = 16384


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
    """The forwards to swap in for whole sequences. Call it in the train mode and grad mode that the model will use."""
    forwards = row_wise(model)
    head = model.get_output_embeddings()  # type: ignore[operator]
    for module in text_modules(model):
        if module in forwards and type(module).__name__ in _GATED:
            parts = [module.get_submodule(name) for name in ("gate_proj", "up_proj", "down_proj")]
            gate, up, down = map(projection_of, parts)
            if gate and up and down and is_untouched(*parts):
                forwards[module] = partial(
                    lora_mlp, gate=gate, up=up, down=down, gelu=is_gelu(module), stores=stores
                )
        elif (
            module is not head
            and type(module) is not nn.Linear
            and (projection := projection_of(module))
        ):
            forwards[module] = partial(lora_linear, projection=projection)
    return forwards


def has_lean_mlp(model: nn.Module) -> bool:
    """Whether training will use the fused MLP, which saves only its input for the backward pass."""
    drops = any(getattr(m, "p", 0) for name, m in model.named_modules() if "lora_dropout" in name)
    with torch.enable_grad():
        return not drops and any(
            getattr(f, "func", None) is lora_mlp for f in for_sequences(model).values()
        )


def families(model: nn.Module) -> Iterator[list[nn.Module]]:
    """The model's modules, in lists of those that take the same input."""
    for parent in text_modules(model):
        children = dict(parent.named_children())
        yield from (
            [children.pop(name) for name in names if name in children] for names in _SIBLINGS
        )
        yield from ([child] for child in children.values())


def text_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The language model's modules, less the insides of adapters. Towers are left alone: no self-check runs them."""
    return _outside_adapters(language_model(base_model(model)))


def _outside_adapters(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not hasattr(module, "base_layer"):
        for child in module.children():
            yield from _outside_adapters(child)


def row_wise(model: nn.Module) -> Forwards:
    """The forwards of the norms, gates, rotations and experts, which suit both whole sequences and single tokens."""
    forwards: Forwards = {}
    for module in text_modules(model):
        name = type(module).__name__
        if name.endswith("RMSNorm") and (settings := norm_settings(module)):
            forwards[module] = partial(_norm, module, *settings)
        elif name in _GATED and is_gelu(module) is not None:
            forwards[module] = partial(_gated, module, is_gelu(module))
        elif name.endswith("Attention") and has_plain_rotation(module):
            forwards[module] = partial(_attention, module, sys.modules[type(module).__module__])
    return forwards | for_experts(model)


def for_experts(model: nn.Module) -> Forwards:
    mixtures = (module for module in text_modules(model) if experts.can_take_over(module))
    return {
        module: partial(experts.forward, module)
        for module in mixtures
        if is_untouched(*module.modules())
    }


def _norm(module: Any, eps: float, offset: float, x: Tensor) -> Tensor:
    return layers.rms_norm(x, module.weight, eps, offset)


def _gated(module: Any, gelu: Any, x: Tensor) -> Tensor:
    return module.down_proj(layers.glu(module.gate_proj(x), module.up_proj(x), gelu=gelu))


def _attention(module: nn.Module, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an attention layer with our RoPE. transformers calls a module-level function, so that is replaced."""
    theirs = getattr(source, ROTATION)
    setattr(source, ROTATION, partial(_rotation, theirs))
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        setattr(source, ROTATION, theirs)


def _rotation(theirs: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Only a call with just the query, the key, the cosines and the sines, for whole heads, is ours to take."""
    is_usual = len(args) >= 4 and all(extra is None for extra in (*args[4:], *named.values()))
    if (
        is_usual
        and args[1] is not None
        and args[0].ndim == 4
        and args[2].shape[1:] == args[0].shape[2:]
    ):
        return layers.rope(*args[:4])
    return theirs(*args, **named)


def norm_settings(module: Any) -> tuple[float, float] | None:
    """An RMSNorm's epsilon and the offset that it adds to its weight, or None if our kernel cannot replace it."""
    eps, weight = (
        getattr(module, "variance_epsilon", getattr(module, "eps", None)),
        getattr(module, "weight", None),
    )
    if (
        not isinstance(eps, float)
        or weight is None
        or weight.ndim != 1
        or len(weight) > _WIDEST_NORM
    ):
        return None
    if (kind := (type(module), len(weight), eps)) not in _offsets:
        _offsets[kind] = _probe_norm(module, eps)
    offset = _offsets[kind]
    return None if offset is None else (eps, offset)


_offsets: dict[tuple[type, int, float], float | None] = {}


def _probe_norm(module: Any, eps: float) -> float | None:
    if (
        len(inspect.signature(type(module).forward).parameters) != 2
        or len(list(module.parameters())) != 1
    ):
        return None
    x, weight = _probe(2, len(module.weight))
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _parameters={"weight": weight})
    result = type(module).forward(clone, x[None] * eps**0.5)
    candidates = {
        offset: layers_torch.rms_norm(x[None] * eps**0.5, weight, eps, offset)
        for offset in (0.0, 1.0)
    }
    return next((offset for offset, ours in candidates.items() if _is_close(result, ours)), None)


def has_plain_rotation(attention: nn.Module) -> bool:
    return _rotates_halves(getattr(sys.modules.get(type(attention).__module__), ROTATION, None))


@functools.cache
def _rotates_halves(rotation: Any) -> bool:
    if rotation is None:
        return False
    query, key, (cos, sin) = _probe(3, 3, 2, 8)[0], _probe(3, 1, 8), _probe(2, 3, 8)
    try:
        theirs = rotation(
            query.transpose(0, 1)[None], key.transpose(0, 1)[None], cos[None], sin[None]
        )
    except (RuntimeError, TypeError, IndexError, ValueError):  # It takes other arguments.
        return False
    ours = layers_torch.rope(query, key, cos, sin, backward=False)
    is_pair = isinstance(theirs, tuple) and len(theirs) == 2
    return is_pair and all(
        _is_close(a[0].transpose(0, 1), b) for a, b in zip(theirs, ours, strict=True)
    )


def is_gelu(module: Any) -> Any:
    """False for SiLU, True for GELU's tanh form, and None for any other activation."""
    if (kind := type(module.act_fn)) not in _activations:
        x = _probe(64) * 3
        result = module.act_fn.forward(x.clone())
        matches = {False: F.silu(x), True: F.gelu(x, approximate="tanh")}
        _activations[kind] = next(
            (gelu for gelu, ours in matches.items() if _is_close(result, ours)), None
        )
    return _activations[kind] if is_untouched(module.act_fn) else None


_activations: dict[type, bool | None] = {}


def _probe(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), device="cpu")


def _is_close(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs.float(), ours, rtol=1e-5, atol=1e-5)
