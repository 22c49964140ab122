"""CUDA graphs: the hundreds of launches for one token, captured once and replayed as one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from fastgrpo.kernels.selfcheck import NotNeeded

Work = Callable[[], None]
# Runs the work once, and returns a function that repeats it on the same memory.
Capture = Callable[[Work], Work]

_TORCH_STREAMS = 32  # torch hands out this many streams in turn, and then the same ones again.
# Each stream keeps a cuBLAS workspace, so streams are used again.
_idle_streams: list[torch.cuda.Stream] = []
_busy_streams: list[torch.cuda.Stream] = []


def captured_size(rows: int) -> int:
    """The next batch size that has a graph: 1, 2, 4, 8, 16, then 24, 32, 48, 64, 96 and so on."""
    power_of_two = 1 << (rows - 1).bit_length()
    three_quarters = power_of_two * 3 // 4
    return three_quarters if 16 < rows <= three_quarters else power_of_two


@contextmanager
def cuda_graphs(device: torch.device) -> Iterator[Capture]:
    """End the block before the KV cache moves, since a graph holds its addresses.

    When a graph ends, torch frees the cuBLAS workspace of the stream that it was captured on,
    though other graphs may use it (pytorch#193402). So a block has a stream to itself, and its
    graphs all end with it, even if a traceback still holds them.
    """
    with torch.cuda.device(device):
        torch.cuda.empty_cache()  # While it captures, the allocator cannot give idle memory back.
        pool = torch.cuda.graph_pool_handle()

    def capture(work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream(device)
        graphs.callback(graph.reset)
        stream.wait_stream(current)
        try:
            # `torch.cuda.graph` would collect Python's garbage first, which takes as long as
            # many tokens.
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

    with _own_stream(device) as stream, ExitStack() as graphs:
        yield capture


def without_waiting(work: Work) -> Work:
    """A `Capture` that captures nothing, but raises if `work` waits for the GPU.

    A real capture could not recover from that.
    """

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


@contextmanager
def _own_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    stream = _free_stream(device)
    _idle_streams[:] = [each for each in _idle_streams if each != stream]
    _busy_streams.append(stream)
    try:
        yield stream
    finally:
        _busy_streams.remove(stream)
        _idle_streams.append(stream)


def _free_stream(device: torch.device) -> torch.cuda.Stream:
    for stream in _idle_streams:
        if stream.device == device and stream not in _busy_streams:
            return stream
    for _ in range(_TORCH_STREAMS):
        stream = torch.cuda.Stream(device)
        if stream.device == device and stream not in _busy_streams:
            return stream
    raise RuntimeError(
        "Every CUDA stream holds the graphs of an engine. Delete the models that you no longer "
        "need."
    )
