"""Recognises a model's norms, rotations and activations by what they compute.

A probe runs one on a small random input, and compares its output with ours.
"""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgrpo.kernels import layers_torch
from fastgrpo.layers.projections import is_untouched

ROTATION = "apply_rotary_pos_emb"  # the name of the function in each of transformers' model files
_WIDEST_NORM = 16384

_norm_offsets: dict[tuple[type, int, float], float | None] = {}  # by class, width and epsilon
_activations: dict[type, bool | None] = {}  # the result of `is_gelu`, by class


def norm_settings(module: Any) -> tuple[float, float] | None:
    """An RMSNorm's epsilon, and the offset that it adds to its weight.

    Returns None if our kernel cannot replace it.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weight = getattr(module, "weight", None)
    if not isinstance(eps, float) or weight is None:
        return None
    if weight.ndim != 1 or len(weight) > _WIDEST_NORM:
        return None
    kind = (type(module), len(weight), eps)
    if kind not in _norm_offsets:
        _norm_offsets[kind] = _probe_norm(module, eps)
    offset = _norm_offsets[kind]
    return None if offset is None else (eps, offset)


def _probe_norm(module: Any, eps: float) -> float | None:
    forward = type(module).forward
    if len(inspect.signature(forward).parameters) != 2 or len(list(module.parameters())) != 1:
        return None
    x, weight = _random(2, len(module.weight))
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _parameters={"weight": weight})
    scale = eps**0.5  # The input must be small enough for the epsilon to matter.
    theirs = forward(clone, x[None] * scale)
    for offset in (0.0, 1.0):
        if _is_close(theirs, layers_torch.rms_norm(x[None] * scale, weight, eps, offset)):
            return offset
    return None


def rotation_of(module: nn.Module) -> Any:
    """The rotary embedding's function in the file that defines the module's class, or None."""
    return getattr(sys.modules.get(type(module).__module__), ROTATION, None)


def has_plain_rotation(attention: nn.Module) -> bool:
    return _rotates_halves(rotation_of(attention))


@functools.cache
def _rotates_halves(rotation: Any) -> bool:
    if rotation is None:
        return False
    query = _random(3, 3, 2, 8)[0]  # [tokens, heads, size]
    key = _random(3, 1, 8)
    cos, sin = _random(2, 3, 8)
    try:
        theirs = rotation(
            query.transpose(0, 1)[None], key.transpose(0, 1)[None], cos[None], sin[None]
        )
    except (RuntimeError, TypeError, IndexError, ValueError):  # It takes other arguments.
        return False
    if not isinstance(theirs, tuple) or len(theirs) != 2:
        return False
    ours = layers_torch.rope(query, key, cos, sin, backward=False)
    return all(_is_close(a[0].transpose(0, 1), b) for a, b in zip(theirs, ours, strict=True))


def is_gelu(mlp: Any) -> Any:
    """False for SiLU, True for GELU's tanh form, and None for any other activation."""
    kind = type(mlp.act_fn)
    if kind not in _activations:
        _activations[kind] = _probe_activation(mlp.act_fn)
    return _activations[kind] if is_untouched(mlp.act_fn) else None


def _probe_activation(activation: nn.Module) -> bool | None:
    x = _random(64) * 3
    theirs = activation.forward(x.clone())
    if _is_close(theirs, F.silu(x)):
        return False
    if _is_close(theirs, F.gelu(x, approximate="tanh")):
        return True
    return None


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), device="cpu")


def _is_close(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs.float(), ours, rtol=1e-5, atol=1e-5)
