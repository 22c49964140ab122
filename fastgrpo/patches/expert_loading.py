"""Changes a mixture's experts while transformers loads them, so that they are never all held in 16 bits."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    """Inside the block, experts get `convert(experts, name, weight)` in place of each weight that has been read."""

    def hook(module: nn.Module, name: str, weight: nn.Parameter | None) -> Any:
        if (
            weight is None
            or weight.is_meta
            or not is_experts(module)
            or name not in projection_names(module)
        ):
            return None
        converted = nn.Parameter(convert(module, name, weight), requires_grad=False)
        vars(converted)["_is_hf_initialized"] = vars(module)["_is_hf_initialized"] = True
        return converted

    with ExitStack() as stack:
        stack.enter_context(modules.register_module_parameter_registration_hook(hook))
        # Otherwise threads read every tensor ahead, and the GPU's allocator reserves the model's 16-bit size.
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        stack.enter_context(
            replaced(modeling_utils, caching_allocator_warmup=lambda *_, **__: None)
        )
        yield


@contextmanager
def as_stored_in_mxfp4() -> Iterator[None]:
    """Inside the block, new experts have `NAME_blocks` and `NAME_scales` in place of each weight, as the file does."""

    def hook(_: nn.Module, __: str, experts: Any) -> None:
        if experts is None or not is_experts(experts):
            return
        vars(experts)["_is_hf_initialized"] = True
        for name in projection_names(experts):
            weight = experts._parameters.pop(name)
            count, outputs, inputs = (weight.mT if experts.is_transposed else weight).shape
            shape = count, outputs, inputs // MXFP4_BLOCK
            experts.register_buffer(
                f"{name}_blocks", weight.new_empty(*shape, MXFP4_BLOCK // 2, dtype=torch.uint8)
            )
            experts.register_buffer(f"{name}_scales", weight.new_empty(shape, dtype=torch.uint8))

    with modules.register_module_module_registration_hook(hook):
        yield
