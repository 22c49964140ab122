"""Marks the storages that are on the simulated card, and counts their bytes."""

from dataclasses import dataclass

import torch

# Inside this block, a tensor's methods do not go through `functions.py`.
unwatched = torch._C.DisableTorchFunction


@dataclass
class Usage:
    allocated: int = 0
    peak: int = 0


usage = Usage()


class _Allocation:
    """It lives as long as the storage that it marks."""

    __slots__ = ("size", "usage")

    def __init__(self, size):
        self.size, self.usage = size, usage
        usage.allocated += size
        usage.peak = max(usage.peak, usage.allocated)

    def __del__(self):
        self.usage.allocated -= self.size


def holds(storage):
    return hasattr(storage, "simulated_allocation")


def allocate(storage):
    if not holds(storage):
        storage.simulated_allocation = _Allocation(storage.nbytes())
    return storage


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "simulated_allocation")


def place_on_gpu(tensors):
    for tensor in tensors:
        if not tensor.is_meta:
            allocate(tensor.untyped_storage())


def tensors_in(*values):
    """The tensors among `values`, and in their lists and tuples. torch's `tree_leaves` is several times slower."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found
