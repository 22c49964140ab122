"""Converts a mixture's experts as transformers loads them, so they are never all in 16 bits."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from transformers import modeling_utils

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.experts import is_experts, projection_names

MXFP4_BLOCK = 32


@contextmanager
def each_weight_through(convert: Callable[[Any, str, Tensor], Tensor]) -> Iterator[None]:
    """Inside the block, each weight read for experts becomes `convert(experts, name, weight)`."""

    def hook(module: nn.Module, name: str, weight: nn.Parameter | None) -> Any:
        if weight is None or weight.is_meta:
            return None
        if not is_experts(module) or name not in projection_names(module):
            return None
        converted = nn.Parameter(convert(module, name, weight), requires_grad=False)
        vars(converted)["_is_hf_initialized"] = True
        vars(module)["_is_hf_initialized"] = True
        return converted

    with (
        modules.register_module_parameter_registration_hook(hook),
        # Otherwise threads would read every tensor ahead.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        # Otherwise the GPU's allocator would reserve the model's 16-bit size.
        replaced(modeling_utils, caching_allocator_warmup=lambda *_, **__: None),
    ):
        yield


@contextmanager
def as_stored_in_mxfp4() -> Iterator[None]:
    """Inside the block, new experts get `NAME_blocks` and `NAME_scales` for each weight `NAME`.

    That is how an MXFP4 checkpoint stores them.
    """

    def hook(_: nn.Module, __: str, experts: Any) -> None:
        if experts is None or not is_experts(experts):
            return
        vars(experts)["_is_hf_initialized"] = True
        for name in projection_names(experts):
            weight = experts._parameters.pop(name)
            if experts.is_transposed:
                weight = weight.mT
            count, outputs, inputs = weight.shape
            shape = (count, outputs, inputs // MXFP4_BLOCK)
            blocks = weight.new_empty(*shape, MXFP4_BLOCK // 2, dtype=torch.uint8)
            scales = weight.new_empty(shape, dtype=torch.uint8)
            experts.register_buffer(f"{name}_blocks", blocks)
            experts.register_buffer(f"{name}_scales", scales)

    with modules.register_module_module_registration_hook(hook):
        yield
