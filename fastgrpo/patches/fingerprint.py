"""Tells whether anything but training has changed a model.

It neither reads the weights nor waits for the GPU.
"""

import weakref
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from fastgrpo.patches.architecture import has_hooks


def fingerprint(model: nn.Module) -> list[Any]:
    """A value that stays equal while only the contents of trainable parameters and buffers change.

    It covers the modules, their hooks, the adapters in use, and where each tensor is. torch does
    not count writes through `.data`, so such a write to a frozen weight goes unnoticed.
    """
    marks: list[Any] = []
    for module in model.modules():
        hooks = []
        if has_hooks(module):
            hooks = [*module._forward_hooks, *module._forward_pre_hooks]
        marks.append((weakref.ref(module), vars(module).get("forward"), hooks))
        if isinstance(module, BaseTunerLayer):
            marks.append(_adapter_state(module))
        for parameter in module._parameters.values():
            if parameter is not None:
                marks.append((_place(parameter), _writes(parameter)))
        for buffer in module._buffers.values():
            if buffer is not None:
                marks.append(_place(buffer))
    return marks


def _adapter_state(layer: BaseTunerLayer) -> tuple[Any, ...]:
    scales = dict(getattr(layer, "scaling", {}))
    return list(layer.active_adapters), layer.disable_adapters, list(layer.merged_adapters), scales


def _place(x: Tensor) -> tuple[Any, ...]:
    """Identifies a tensor's memory. An address would not: a new tensor can get a freed one's."""
    return (
        id(x),
        weakref.ref(x.untyped_storage()),
        x.data_ptr(),
        x.shape,
        x.stride(),
        x.dtype,
        x.requires_grad,
    )


def _writes(x: Tensor) -> int | None:
    """How often a frozen tensor has been written to, or None for any other tensor."""
    if x.requires_grad or x.is_inference():
        return None
    return x._version
