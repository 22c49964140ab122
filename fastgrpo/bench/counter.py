"""Counts what torch is asked to do on one device: arithmetic, launches, and the peak of live tensors."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fastgrpo.patches.dispatch import Watcher, launches_a_kernel, tensors_in


class Counter(Watcher):
    """`existing` are the tensors that were there before the block, and count towards its peak."""

    def __init__(self, device: str, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.flops = self.launches = self.live_bytes = self.peak_bytes = 0
        self._device = device
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.note(existing)

    def observe(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        inputs = [x for x in tensors_in((args, kwargs)) if x.device.type == self._device]
        outputs = [x for x in tensors_in(result) if x.device.type == self._device]
        if formula := flop_registry.get(operation.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif operation.overloadpacket is torch.ops.aten.addmm_:
            self.flops += 2 * args[0].numel() * args[1].shape[1]
        elif "gemm_4bit" in operation.name():
            self.flops += 2 * result.numel() * args[0].shape[-1]
        self.launches += bool(inputs or outputs) and launches_a_kernel(operation)
        self.note(outputs)

    def note(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._storages:
                self._storages.add(storage)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _freed(self, size: int) -> None:
        self.live_bytes -= size
