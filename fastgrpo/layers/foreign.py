"""Finds the layers that another library or the user has patched.

The patch must run, so our kernels skip those layers.
"""

from collections import defaultdict
from typing import Any

from torch import nn

from fastgrpo.layers import probes
from fastgrpo.layers.llama import is_llama_like
from fastgrpo.patches.architecture import has_hooks

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")
# Suffixes of class names. We replace the `forward` of a _REPLACED module, so its hooks still run.
# We never call a _BYPASSED module, so its hooks would not.
_REPLACED = ("RMSNorm", "MLP", "Attention")
_BYPASSED = ("Linear", "Linear4bit", "SiLU", "SiLUActivation", "GELUTanh")


def foreign_patches(model: Any) -> list[str]:
    """One warning for each kind of patch that keeps our kernels from being used."""
    bypassed: tuple[str, ...] = _BYPASSED
    if is_llama_like(model):  # Our decoder calls none of such a model's layers.
        bypassed = (*_BYPASSED, *_REPLACED, "DecoderLayer")
    ends = (*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules())
    names_by_patch: dict[str, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        kind = type(module).__name__
        if not kind.endswith(bypassed + _REPLACED) or module in ends:
            continue
        patch = _replacement(module, model)
        if patch:
            names_by_patch[patch].append(name)
        elif kind.endswith(bypassed) and has_hooks(module):
            names_by_patch["a hook"].append(name)
    return [_notice(names, patch) for patch, names in names_by_patch.items()]


def _notice(names: list[str], patch: str) -> str:
    subject = f"the layer {names[0]} has"
    if len(names) > 1:
        subject = f"{len(names)} layers, such as {names[0]}, have"
    return (
        f"{subject} {patch}, so our fused kernels are left out there. The results are right, but "
        "slower. For full speed, do without that patch. Common sources are use_kernels=True, "
        "use_liger_kernel=True and debugging hooks."
    )


def _replacement(module: nn.Module, model: Any) -> str | None:
    """What has been replaced in this module, in words, or None."""
    if "forward" in vars(module):
        return f"a forward method from {_package_of(vars(module)['forward'])}"
    if not type(model).__module__.startswith("transformers."):
        return None  # A custom model's own classes are not patches.
    kind = type(module)
    if _package_of(kind) not in _LIBRARIES and not isinstance(module, nn.Linear):
        return f"a class from {_package_of(kind)}"
    if kind.__name__.endswith("Attention"):
        return _replaced_rotation(module)
    return None


def _replaced_rotation(attention: nn.Module) -> str | None:
    rotation = probes.rotation_of(attention)
    # transformers makes the function a module, where the package `kernels` is installed.
    if isinstance(rotation, nn.Module):
        rotation = vars(rotation).get("forward", type(rotation))
    if not rotation or probes.has_plain_rotation(attention):
        return None
    package = _package_of(rotation)
    if package in _LIBRARIES:
        return None
    return f"a rotary embedding from {package}"


def _package_of(code: Any) -> str:
    """The package that a class, a function or a partial call comes from."""
    function = getattr(code, "func", code)
    module = str(getattr(function, "__module__", "another library"))
    return module.partition(".")[0]
