"""Tells whether anything but training has changed a model, without reading its weights or waiting for the GPU."""

import weakref
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from fastgrpo.patches.architecture import has_hooks


def fingerprint(model: nn.Module) -> list[Any]:
    """Equal to an earlier one if only the values of trainable parameters and of buffers have changed since.

    It covers the modules, their hooks, the adapters in use, and where each tensor is. torch does not count writes
    through `.data`, so such a write to a frozen weight goes unnoticed.
    """
    marks: list[Any] = []
    for module in model.modules():
        hooks = [*module._forward_hooks, *module._forward_pre_hooks] if has_hooks(module) else []
        marks.append((weakref.ref(module), vars(module).get("forward"), hooks))
        if isinstance(module, BaseTunerLayer):
            scales = dict(getattr(module, "scaling", {}))
            marks.append(
                (
                    list(module.active_adapters),
                    module.disable_adapters,
                    list(module.merged_adapters),
                    scales,
                )
            )
        marks += [(_place(x), _writes(x)) for x in module._parameters.values() if x is not None]
        marks += [_place(x) for x in module._buffers.values() if x is not None]
    return marks


def _place(x: Tensor) -> tuple[Any, ...]:
    """An address alone would not do, since a new tensor can get that of a freed one."""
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
    return None if x.requires_grad or x.is_inference() else x._version
