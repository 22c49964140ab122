"""Counts the FLOPs, kernel launches, bytes moved and peak tensor memory of torch's operations on one device."""

import math
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fastgrpo.kernels.launching import Cost, launches_told_to
from fastgrpo.patches.dispatch import Watcher, launches_a_kernel, tensors_in
from fastgrpo.patches.fused_gemm import has_fused_gemm

_GATHERS = (
    "embedding",
    "gather",
    "index",
    "index_select",
)  # They read only as much as they return.
_SCATTERS = (
    "index_add_",
    "index_copy_",
    "index_fill_",
    "index_put_",
    "scatter_",
)  # They write only a part.
_OVERWRITES = (
    "copy_",
    "fill_",
    "zero_",
    "zeros_like",
    "ones_like",
    "new_zeros",
    "new_ones",
)  # They read no `self`.


class Launch(NamedTuple):
    bytes: int
    flops: int
    on_tensor_cores: bool


class Counter(Watcher):
    """Counts the work in a `with` block. `existing` tensors were allocated before it, and count towards the peak.

    A launch is counted as if it read each input from memory once, and wrote each output once. Triton's launches are
    seen only on the `meta` device.
    """

    def __init__(self, device: str, existing: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._device, self._exits = device, ExitStack()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._track(existing)
        self.restart()

    def __enter__(self) -> "Counter":
        self._exits.enter_context(launches_told_to(self._observe_triton))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._exits:
            super().__exit__(*error)

    def restart(self) -> None:
        """Forget the work so far, but not the tensors that are alive."""
        self.launched: list[Launch] = []
        self.peak_bytes = self.live_bytes
        self._needed = dict.fromkeys(map(id, self._storages), 0)

    @property
    def launches(self) -> int:
        return len(self.launched)

    @property
    def flops(self) -> int:
        return sum(launch.flops for launch in self.launched)

    @property
    def moved_bytes(self) -> int:
        return sum(launch.bytes for launch in self.launched)

    @property
    def needed_bytes(self) -> int:
        """The bytes used of the tensors that were alive at the start, each counted once: a lower bound on traffic."""
        return sum(self._needed.values())

    def observe(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        inputs = [x for x in tensors_in((args, kwargs)) if x.device.type == self._device]
        outputs = [x for x in tensors_in(result) if x.device.type == self._device]
        is_empty = bool(outputs) and not any(
            x.numel() for x in outputs
        )  # torch then launches nothing.
        if (inputs or outputs) and launches_a_kernel(operation) and not is_empty:
            name = operation.overloadpacket.__name__
            moved = [*inputs, *outputs]
            if name in _GATHERS:
                moved = [*inputs[1:], *outputs, *outputs]
            elif name in _SCATTERS:
                moved = [*inputs[1:], *inputs[1:][-1:]]
            elif name in _OVERWRITES:
                moved = [*inputs[1:], *outputs]
            extra = _dequantised_bytes(*args[:5]) if name == "gemm_4bit" else 0
            is_half = all(x.dtype != torch.float32 for x in inputs[:2])
            self.launched.append(
                Launch(self._move(moved) + extra, _flops(operation, args, kwargs, result), is_half)
            )
        self._track(outputs)

    def _track(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._storages:
                self._storages.add(storage)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _observe_triton(self, cost: Cost) -> None:
        self.launched.append(Launch(self._move(cost.moved), cost.flops, cost.on_tensor_cores))

    def _move(self, tensors: Iterable[Tensor]) -> int:
        total = 0
        for x in tensors:
            size = x.itemsize * math.prod(
                length for length, stride in zip(x.shape, x.stride(), strict=True) if stride
            )
            if (key := id(x.untyped_storage())) in self._needed:
                self._needed[key] = max(self._needed[key], size)
            total += size
        return total

    def _freed(self, size: int) -> None:
        self.live_bytes -= size


def _flops(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name = operation.overloadpacket.__name__
    if name.startswith("_scaled_dot_product") and operation.overloadpacket in flop_registry:
        # Some releases of torch refuse to count attention that has fewer key heads than query heads.
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward : is_backward + 3]
        pairs, size, value_size = (
            query.shape[:-1].numel() * key.shape[-2],
            key.shape[-1],
            value.shape[-1],
        )
        return 2 * pairs * (3 * size + 2 * value_size if is_backward else size + value_size)
    if formula := flop_registry.get(operation.overloadpacket):
        return formula(*args, **kwargs, out_val=result)
    if name == "addmm_":
        return 2 * args[0].numel() * args[1].shape[1]
    return 2 * result.numel() * args[0].shape[-1] if name == "gemm_4bit" else 0


def _dequantised_bytes(x: Tensor, _: Tensor, shape: tuple[int, int], __: Tensor, block: int) -> int:
    """Where bitsandbytes has no fused kernel, it writes the weight out and reads it back."""
    is_fused = has_fused_gemm(x.device, x.dtype, x.shape[:-1].numel(), shape[0], shape[1], block)
    return 0 if is_fused else 2 * math.prod(shape) * x.itemsize
