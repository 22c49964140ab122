"""CUDA graphs: a step's hundreds of launches, recorded once and replayed as one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch

from fastgrpo.kernels.selfcheck import NotNeeded

Step = Callable[[], None]


class Recorder(Protocol):
    def __call__(self, step: Step) -> Step:
        """Run `step` once, and return what repeats its work on the same memory."""


@contextmanager
def cuda_graphs(device: torch.device) -> Iterator[Recorder]:
    """For one call to an engine, since a graph holds the addresses of that call's cache.

    The graphs end with the block, even if a traceback still holds them. When a graph ends, torch frees the cuBLAS
    workspace of its stream. Left to the garbage collector, that could happen while a later call's graphs use it.
    """
    with torch.cuda.device(device):
        torch.cuda.empty_cache()  # While it captures, the allocator cannot give idle memory back.
        pool = torch.cuda.graph_pool_handle()

    def record(step: Step) -> Step:
        graph, stream, current = torch.cuda.CUDAGraph(), _stream(device), torch.cuda.current_stream(device)
        graphs.callback(graph.reset)
        stream.wait_stream(current)
        try:
            # `torch.cuda.graph` would collect Python's garbage first, which takes as long as many steps.
            with torch.cuda.stream(stream):
                step()  # It compiles the kernels, and makes cuBLAS's workspace for this stream.
                stream.synchronize()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(stream)
        return graph.replay

    with ExitStack() as graphs:
        yield record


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
