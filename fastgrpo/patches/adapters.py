"""Disables or swaps PEFT's adapters inside a `with` block, without changing which parameters are trainable."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

_TEMPORARY_ADAPTER = "fastgrpo_request"


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Disable the adapters on each layer directly, so that the `PeftModel` around `model` is not needed."""
    with _same_trainable_parameters(model), ExitStack() as stack:
        for layer in model.modules():
            if (
                isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper)
                and not layer.disable_adapters
            ):
                layer.enable_adapters(False)
                stack.callback(layer.enable_adapters, True)
        yield


@contextmanager
def saved_adapter(model: nn.Module, path: str, config: PeftConfig) -> Iterator[None]:
    """Inside the block, use the adapter saved in `path` in place of any adapter that the model has."""
    with _same_trainable_parameters(model), ExitStack() as stack:
        if isinstance(model, PeftModel):
            config.init_lora_weights = (
                True  # Some starts, such as PiSSA's, would change the base weights again.
            )
            model.add_adapter(_TEMPORARY_ADAPTER, config)
            stack.callback(model.delete_adapter, _TEMPORARY_ADAPTER)
            model.load_adapter(path, adapter_name=_TEMPORARY_ADAPTER)
            stack.callback(model.set_adapter, model.active_adapter)
            model.set_adapter(_TEMPORARY_ADAPTER)
        else:
            stack.callback(vars(model).pop, "peft_config", None)
            stack.callback(
                PeftModel.from_pretrained(model, path, adapter_name=_TEMPORARY_ADAPTER).unload
            )
        yield


@contextmanager
def _same_trainable_parameters(model: nn.Module) -> Iterator[None]:
    """Restore each `requires_grad` after the block, because PEFT changes them whenever it switches an adapter."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad = flag
