"""Disables or swaps PEFT's adapters in a `with` block, keeping the same parameters trainable."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

_TEMPORARY_ADAPTER = "fastgrpo_request"


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Disable the adapters on each layer directly, so that no `PeftModel` is needed."""
    with _same_trainable_parameters(model), ExitStack() as stack:
        for layer in model.modules():
            if not isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper):
                continue
            if not layer.disable_adapters:
                layer.enable_adapters(False)
                stack.callback(layer.enable_adapters, True)
        yield


@contextmanager
def saved_adapter(model: nn.Module, path: str, config: PeftConfig) -> Iterator[None]:
    """Inside the block, use the adapter saved in `path` in place of any that the model has."""
    with _same_trainable_parameters(model), ExitStack() as stack:
        if isinstance(model, PeftModel):
            # Some initialisations, such as PiSSA's, would change the base weights again.
            config.init_lora_weights = True
            model.add_adapter(_TEMPORARY_ADAPTER, config)
            stack.callback(model.delete_adapter, _TEMPORARY_ADAPTER)
            model.load_adapter(path, adapter_name=_TEMPORARY_ADAPTER)
            stack.callback(model.set_adapter, model.active_adapter)
            model.set_adapter(_TEMPORARY_ADAPTER)
        else:
            stack.callback(vars(model).pop, "peft_config", None)
            adapted = PeftModel.from_pretrained(model, path, adapter_name=_TEMPORARY_ADAPTER)
            stack.callback(adapted.unload)
        yield


@contextmanager
def _same_trainable_parameters(model: nn.Module) -> Iterator[None]:
    """Restore each `requires_grad` after the block. PEFT sets them when it switches an adapter."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad = flag
