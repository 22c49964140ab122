"""Keeps the inputs of recomputed layers in the host's pinned memory between forward and backward.

Copies run on a stream of their own, one layer ahead of the computation, so at most two inputs are
on the device.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgrpo.kernels.selfcheck import verified


@dataclass(eq=False)
class _Parked:
    host: Tensor
    device: Tensor | None
    earlier: "_Parked | None"


class Offload:
    """Offloads for one forward pass. Run each of its layers inside `parking`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: _Parked | None = None
        self._stream = _copy_stream(device) if device.type == "cuda" else None

    def parking(self, states: Tensor) -> AbstractContextManager[object]:
        """Inside the block, if autograd saves `states`, they go to the host."""
        shape = states.shape  # The hooks outlive the block, and must not hold the tensor.

        def pack(tensor: Tensor) -> Tensor | _Parked:
            return self._park(tensor) if tensor.shape == shape else tensor

        return torch.autograd.graph.saved_tensors_hooks(pack, self._fetch)

    def close(self) -> None:
        """From now on, only autograd holds what was parked."""
        self._latest = None

    def _park(self, tensor: Tensor) -> _Parked:
        self._finish_copies()
        if self._latest:
            self._latest.device = None
        host = self._copy_to_host(tensor)
        self._latest = _Parked(host, tensor.detach(), self._latest)
        return self._latest

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._stream is not None)
        self._start_copy(host, tensor.detach())
        return host

    def _fetch(self, saved: Tensor | _Parked) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        tensor = self._on_device(saved)
        self._finish_copies()
        saved.device = None
        if saved.earlier:
            self._on_device(saved.earlier)
        return tensor

    def _on_device(self, parked: _Parked) -> Tensor:
        if parked.device is None:
            host = parked.host
            parked.device = torch.empty(host.shape, dtype=host.dtype, device=self._device)
            self._start_copy(parked.device, host)
        return parked.device

    def _start_copy(self, target: Tensor, source: Tensor) -> None:
        if not self._stream:
            target.copy_(source, non_blocking=True)
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def _finish_copies(self) -> None:
        """Make the device's computation wait for the copies, without blocking the host."""
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def offload_works(device: torch.device) -> bool:
    def gradient(offload: Offload | None) -> Tensor:
        states = start = torch.linspace(-1, 1, 2**20, device=device, requires_grad=True)
        for _ in range(4):
            with offload.parking(states) if offload else nullcontext():
                states = states.sin()
            states = 3 * states
        return torch.autograd.grad(states.sum(), start)[0]

    def check() -> None:
        with torch.enable_grad():
            torch.testing.assert_close(gradient(Offload(device)), gradient(None))

    return verified("offloading to the host", check, device, fallback="recomputation on the device")
