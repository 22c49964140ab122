"""Finds the transformers model inside the wrappers of PEFT, DDP, DeepSpeed and `torch.compile`."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from fastgrpo.patches.attributes import replaced

Result = TypeVar("Result")

_KEEP_NAMES = ("logits_to_keep", "num_logits_to_keep")


def base_model(model: nn.Module) -> PreTrainedModel:
    while True:
        inner = _unwrap_once(model)
        if inner is model:
            return model
        model = inner


def _unwrap_once(model: nn.Module) -> nn.Module:
    if isinstance(model, PeftModel):
        return model.get_base_model()
    return model._modules.get("_orig_mod") or extract_model_from_parallel(model)


def through_wrapper(model: nn.Module, work: Callable[[], Result]) -> Result:
    """Run `work` as the model's forward pass.

    DDP and DeepSpeed sync gradients only after their own `forward` has run.
    """
    is_deepspeed = type(model).__name__ == "DeepSpeedEngine"
    if not isinstance(model, DistributedDataParallel) and not is_deepspeed:
        return work()
    with ExitStack() as stack:

        def forward(_: object) -> Result:
            stack.close()
            return work()

        stack.enter_context(replaced(model.get_submodule("module"), forward=forward))
        return model(None)


def logits_to_keep_understood(model: nn.Module) -> AbstractContextManager[None]:
    """Inside the block, `logits_to_keep` gets the base model's name for it, or else is dropped.

    A wrapper's `forward` takes any keyword, so only the base model's signature shows the name.
    Given another name, a model either raises, or ignores it and computes the logits of every
    position.
    """
    base = base_model(model)
    parameters = inspect.signature(type(base).forward).parameters
    known = [name for name in _KEEP_NAMES if name in parameters]
    inner = base.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = [kwargs.pop(name) for name in _KEEP_NAMES if name in kwargs]
        if known and given:
            kwargs[known[0]] = given[0]
        return inner(*args, **kwargs)

    return replaced(base, forward=forward)  # PEFT calls `forward` itself, so a hook would not run.


def base_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The base parameters, named as before PEFT wrapped them. A tied weight has both its names."""
    named = model.named_parameters(remove_duplicate=False)
    return {
        name.replace(".base_layer.", "."): parameter
        for name, parameter in named
        if ".lora_" not in name
    }


def adaptable_layers(model: PreTrainedModel) -> dict[str, nn.Linear]:
    """The base model's linear layers, except the LM head, named as before PEFT wrapped them."""
    return {
        name.removesuffix(".base_layer"): layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and ".lora_" not in name
        and layer is not model.get_output_embeddings()
    }
