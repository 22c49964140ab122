"""Counts the bytes of the tensors that torch allocates on one device, a CPU included."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastgrpo.patches.dispatch import Watcher, tensors_in


class Counter(Watcher):
    """Follows the memory in a `with` block. `existing` tensors are older, and count too."""

    def __init__(self, device: str, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._device = device
        self._track(existing)

    def observe(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        self._track(self.on_device(result))

    def on_device(self, structure: object) -> list[Tensor]:
        return [x for x in tensors_in(structure) if x.device.type == self._device]

    def _track(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage not in self.storages:
                self.storages.add(storage)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _freed(self, size: int) -> None:
        self.live_bytes -= size
