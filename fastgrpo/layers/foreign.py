"""Finds the layers that another library or the user has patched. The patch must run, so our kernels skip them."""

import sys
from collections import defaultdict
from typing import Any

from torch import nn

from fastgrpo.layers import fusing
from fastgrpo.layers.llama import is_llama_like
from fastgrpo.patches.architecture import has_hooks

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")
# Suffixes of class names. We replace the `forward` of a _REPLACED module, so its hooks still run. We never call a
# _BYPASSED module, so its hooks would not.
_REPLACED = ("RMSNorm", "MLP", "Attention")
_BYPASSED = ("Linear", "Linear4bit", "SiLU", "SiLUActivation", "GELUTanh")


def foreign_patches(model: Any) -> list[str]:
    """One warning for each kind of patch that keeps our kernels from being used."""
    uses_our_decoder = is_llama_like(model)  # Our decoder calls none of the model's layers.
    ends = (*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules())
    found: dict[str, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        kind = type(module).__name__
        is_bypassed = kind.endswith(_BYPASSED + (*_REPLACED, "DecoderLayer") * uses_our_decoder)
        if (is_bypassed or kind.endswith(_REPLACED)) and module not in ends:
            if patch := _replacement(module, model):
                found[patch].append(name)
            elif is_bypassed and has_hooks(module):
                found["a hook"].append(name)
    return [_notice(names, patch) for patch, names in found.items()]


def _notice(names: list[str], patch: str) -> str:
    subject = (
        f"{len(names)} layers, such as {names[0]}, have"
        if names[1:]
        else f"the layer {names[0]} has"
    )
    return (
        f"{subject} {patch}, so our fused kernels are left out there. The results are right, but slower. For full "
        "speed, do without that patch. Common sources are use_kernels=True, use_liger_kernel=True and debugging hooks."
    )


def _replacement(module: nn.Module, model: Any) -> str | None:
    kind = type(module)
    if "forward" in vars(module):
        return f"a forward method from {_package_of(vars(module)['forward'])}"
    if not type(model).__module__.startswith(
        "transformers."
    ):  # A custom model's own classes are not patches.
        return None
    if _package_of(kind) not in _LIBRARIES and not isinstance(module, nn.Linear):
        return f"a class from {_package_of(kind)}"
    rotation = getattr(sys.modules.get(kind.__module__), fusing.ROTATION, None)
    if isinstance(
        rotation, nn.Module
    ):  # as transformers makes it, where the package `kernels` is installed
        rotation = vars(rotation).get("forward", type(rotation))
    if kind.__name__.endswith("Attention") and rotation and not fusing.has_plain_rotation(module):
        return (
            None
            if _package_of(rotation) in _LIBRARIES
            else f"a rotary embedding from {_package_of(rotation)}"
        )
    return None


def _package_of(code: Any) -> str:
    """The package that a class, a function or a partial call comes from."""
    return str(getattr(getattr(code, "func", code), "__module__", "another library")).partition(
        "."
    )[0]
