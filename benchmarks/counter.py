"""Counts the FLOPs, kernel launches and bytes moved of torch's operations on one device."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from benchmarks.meta_gpu import has_fused_gemm
from benchmarks.triton_costs import Cost, launches_told_to
from fastgrpo.bench.counter import Counter

# These read only as much of their first argument as they return.
_GATHERS = ("embedding", "gather", "index", "index_select")
# These write only as much of their first argument as their last one holds.
_SCATTERS = ("index_add_", "index_copy_", "index_fill_", "index_put_", "scatter_")
# These do not read their first argument.
_OVERWRITES = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones")
# Operations whose names begin like this launch no kernel, although they are no views.
_NO_KERNEL = (
    "aten::empty",
    "aten::new_empty",
    "aten::_unsafe_view",
    "aten::lift_fresh",
    "aten::unsafe_split",
    "prim::",
)


class Launch(NamedTuple):
    bytes: int
    flops: int
    on_tensor_cores: bool


class WorkCounter(Counter):
    """Counts the work in a `with` block, besides its memory.

    A launch is counted as if it read each input from memory once, and wrote each output once.
    Triton's launches are seen only on the `meta` device.
    """

    def __init__(self, device: str, existing: Iterable[Tensor] = ()) -> None:
        super().__init__(device, existing)
        self._exits = ExitStack()
        self.restart()

    def __enter__(self) -> "WorkCounter":
        self._exits.enter_context(launches_told_to(self._observe_triton))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._exits:
            super().__exit__(*error)

    def restart(self) -> None:
        """Forgets the work so far, but not the tensors that are alive."""
        self.launched: list[Launch] = []
        self.peak_bytes = self.live_bytes
        self._needed = {id(storage): 0 for storage in self.storages}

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
        """A lower bound on traffic: the bytes used of the tensors alive at the start, once each."""
        return sum(self._needed.values())

    def observe(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        inputs = self.on_device((args, kwargs))
        outputs = self.on_device(result)
        if (inputs or outputs) and _launches_a_kernel(operation, outputs):
            name = operation.overloadpacket.__name__
            size = self._move(_moved(name, inputs, outputs))
            if name == "gemm_4bit":
                size += _dequantised_bytes(*args[:5])
            is_half = all(x.dtype != torch.float32 for x in inputs[:2])
            self.launched.append(Launch(size, _flops(operation, args, kwargs, result), is_half))
        super().observe(operation, args, kwargs, result)

    def _observe_triton(self, cost: Cost) -> None:
        self.launched.append(Launch(self._move(cost.moved), cost.flops, cost.on_tensor_cores))

    def _move(self, tensors: Iterable[Tensor]) -> int:
        """Notes that `tensors` were read or written, and returns their bytes."""
        total = 0
        for tensor in tensors:
            size = _distinct_bytes(tensor)
            key = id(tensor.untyped_storage())
            if key in self._needed:
                self._needed[key] = max(self._needed[key], size)
            total += size
        return total


def _launches_a_kernel(operation: Any, outputs: list[Tensor]) -> bool:
    if outputs and all(x.numel() == 0 for x in outputs):
        return False
    return not operation.is_view and not operation.name().startswith(_NO_KERNEL)


def _moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Lists a tensor once for each time that the operation reads or writes that many bytes."""
    others = inputs[1:]
    if name in _GATHERS:
        return others + outputs + outputs
    if name in _SCATTERS:
        return others + others[-1:]
    if name in _OVERWRITES:
        return others + outputs
    return inputs + outputs


def _distinct_bytes(tensor: Tensor) -> int:
    """An expanded dimension, whose stride is 0, repeats the same bytes."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.itemsize * math.prod(length for length, stride in dimensions if stride)


def _flops(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name = operation.overloadpacket.__name__
    formula = flop_registry.get(operation.overloadpacket)
    if formula and name.startswith("_scaled_dot_product"):
        return _attention_flops(args, is_backward=name.endswith("backward"))
    if formula:
        return formula(*args, **kwargs, out_val=result)
    if name == "addmm_":
        return 2 * args[0].numel() * args[1].shape[1]
    if name == "gemm_4bit":
        return 2 * result.numel() * args[0].shape[-1]
    return 0


def _attention_flops(args: tuple[Any, ...], *, is_backward: bool) -> int:
    """Some releases of torch refuse to count attention with fewer key heads than query heads."""
    query, key, value = args[1:4] if is_backward else args[:3]
    pairs = query.shape[:-1].numel() * key.shape[-2]
    if is_backward:
        return 2 * pairs * (3 * key.shape[-1] + 2 * value.shape[-1])
    return 2 * pairs * (key.shape[-1] + value.shape[-1])


def _dequantised_bytes(x: Tensor, _: Tensor, shape: tuple[int, int], __: Tensor, block: int) -> int:
    """Where bitsandbytes has no fused kernel, it writes the weight out and reads it back."""
    rows = x.shape[:-1].numel()
    outputs, inputs = shape
    if has_fused_gemm(x.device, x.dtype, rows, outputs, inputs, block):
        return 0
    return 2 * outputs * inputs * x.itemsize
