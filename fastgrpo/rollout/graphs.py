"""CUDA graphs: the hundreds of kernel launches for one token, captured once and replayed as one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from fastgrpo.kernels.selfcheck import NotNeeded

Work = Callable[[], None]
# Runs the work once, and returns a function that repeats it on the same memory.
Capture = Callable[[Work], Work]


def captured_size(rows: int) -> int:
    """The next batch size that has a graph: 1, 2, 4, 8, 16, and then 24, 32, 48, 64, 96 and so on."""
    size = 1 << (rows - 1).bit_length()
    return size * 3 // 4 if 16 < rows <= size * 3 // 4 else size


@contextmanager
def cuda_graphs(device: torch.device) -> Iterator[Capture]:
    """End the block before the KV cache moves, since a graph holds its addresses.

    The graphs end with the block, even if a traceback still holds them. When a graph ends, torch frees the cuBLAS
    workspace of its stream. Left to the garbage collector, that could happen while later graphs use it.
    """
    with torch.cuda.device(device):
        torch.cuda.empty_cache()  # While it captures, the allocator cannot give idle memory back.
        pool = torch.cuda.graph_pool_handle()

    def capture(work: Work) -> Work:
        graph, stream, current = torch.cuda.CUDAGraph(), _stream(device), torch.cuda.current_stream(device)
        graphs.callback(graph.reset)
        stream.wait_stream(current)
        try:
            # `torch.cuda.graph` would collect Python's garbage first, which takes as long as many tokens.
            with torch.cuda.stream(stream):
                work()  # It compiles the kernels, and makes cuBLAS's workspace for this stream.
                stream.synchronize()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(stream)
        return graph.replay

    with ExitStack() as graphs:
        yield capture


def without_waiting(work: Work) -> Work:
    """Captures nothing, but raises if `work` waits for the GPU, which a real capture could not recover from."""

    def watched() -> None:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if "synchronizing" in str(error):
                raise NotNeeded("the model's forward pass waits for the GPU") from error
            raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    work()
    return watched


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
