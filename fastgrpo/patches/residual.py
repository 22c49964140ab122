"""Lets Gemma multiply in fp16, which is all that a T4 or a V100 has tensor cores for.

What overflows fp16 in Gemma is its residual stream, and the norms' outputs that are added to it.
Hooks keep those in fp32. Each norm that feeds a block scales the stream down, so its output can go
back to fp16.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from fastgrpo.patches.architecture import decoder_layers
from fastgrpo.patches.loading import compute_in, dtype_keyword

# For each family, the norms that come before a block and those that come after one. Gemma 3n and
# Gemma 4 are left out, since they also multiply the residual stream itself.
_SANDWICH = (
    ("input_layernorm", "pre_feedforward_layernorm"),
    ("post_attention_layernorm", "post_feedforward_layernorm"),
)
_NORMS = {
    "gemma": (("input_layernorm", "post_attention_layernorm"), ()),
    "gemma2": _SANDWICH,
    "gemma3_text": _SANDWICH,
}


def can_have_fp32_residual(config: PretrainedConfig) -> bool:
    return config.get_text_config().model_type in _NORMS


def keep_residual_in_fp32(model: PreTrainedModel) -> None:
    before, after = _NORMS[model.config.get_text_config().model_type]
    for layer in decoder_layers(model):
        for name in before:
            layer.get_submodule(name).register_forward_hook(_narrow_output)
        for name in after:
            layer.get_submodule(name).register_forward_pre_hook(_widen_input)
        if not after:  # Nothing else would widen the stream.
            layer.register_forward_pre_hook(_widen_input)
    _last_norm(model).register_forward_hook(_narrow_output)


def config_for_other_programs(model: PreTrainedModel) -> PretrainedConfig:
    """A copy of the config that says fp32. Without our hooks, fp16 would overflow."""
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        part.update(dtype_keyword(torch.float32))
    return config


def has_fp32_residual(model: PreTrainedModel) -> bool:
    return (
        can_have_fp32_residual(model.config)
        and _narrow_output in _last_norm(model)._forward_hooks.values()
    )


@contextmanager
def each_layer_in_fp32(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block, the layers compute wholly in fp32.

    They are widened one at a time, which takes hardly any memory.
    """
    with ExitStack() as stack:
        stack.enter_context(model.get_input_embeddings().register_forward_hook(_widen_output))
        for layer in decoder_layers(model):
            stack.enter_context(layer.register_forward_pre_hook(_widen_layer))
            stack.enter_context(layer.register_forward_hook(_narrow_layer, always_call=True))
        yield


def _last_norm(model: PreTrainedModel) -> nn.Module:
    first = decoder_layers(model)[0]
    owners = (module for module in model.modules() if first in getattr(module, "layers", ()))
    owner: Any = next(owners)
    return owner.norm


def _widen_layer(layer: nn.Module, _: object) -> None:
    compute_in(layer, torch.float32)


def _narrow_layer(layer: nn.Module, *_: object) -> None:
    compute_in(layer, torch.float16, casts=(torch.float32,))


def _widen_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0].float(), *args[1:]


def _widen_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
    return output.float()


def _narrow_output(norm: Any, _: object, output: Tensor) -> Tensor:
    """Cast a norm's output to the dtype that the next block computes in.

    Autocast's dtype comes first, since a norm that is trained is in fp32 itself. Without autocast
    the output follows the norm's weight, in case the user has cast the whole model.
    """
    if not output.is_meta and torch.is_autocast_enabled(output.device.type):
        return output.to(torch.get_autocast_dtype(output.device.type))
    return output.to(norm.weight.dtype)
