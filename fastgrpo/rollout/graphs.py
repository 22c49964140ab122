"""CUDA graphs: a step's hundreds of launches, recorded once and replayed as one."""

import functools
from collections.abc import Callable
from typing import Protocol

import torch

from fastgrpo.kernels.selfcheck import NotNeeded

Step = Callable[[], None]


class Recorder(Protocol):
    def __call__(self, step: Step) -> Step:
        """Run `step` once, and return what repeats its work on the same memory."""


class CudaGraphs:
    """For one call to an engine, since a graph holds the addresses of that call's cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            torch.cuda.empty_cache()  # While it captures, the allocator cannot give idle memory back.
            self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        graph, stream, current = torch.cuda.CUDAGraph(), _stream(self._device), torch.cuda.current_stream(self._device)
        stream.wait_stream(current)
        # `torch.cuda.graph` would collect Python's garbage first, which takes as long as many steps.
        with torch.cuda.stream(stream):
            step()  # It compiles the kernels, and makes cuBLAS's workspace for this stream.
            stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        current.wait_stream(stream)
        return graph.replay


def without_waiting(step: Step) -> Step:
    """A recorder that records nothing. It finds out safely whether `step` could be captured."""

    def watched() -> None:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            if "synchronizing" in str(error):
                raise NotNeeded("the model's forward pass waits for the GPU") from error
            raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    step()
    return watched


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
