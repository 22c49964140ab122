"""Times bitsandbytes' fused 4-bit product against one with a dequantised copy, on this GPU.

bitsandbytes' own rule only says where its kernel beats dequantising at every call.
"""

import itertools
import statistics
from collections.abc import Callable
from importlib import import_module

import torch

from fastgrpo.engine.graphs import Capture, cuda_graphs
from fastgrpo.layers.products import Call
from fastgrpo.util.user_cache import remembered

_REPEATS = 7
_LEAST_GAIN = 1.05  # A tie goes to the fused kernel, which needs no copy.


def dense_wins(device: torch.device, shape: str, prepare: Callable[[], tuple[Call, Call]]) -> bool:
    """Whether the dense product is faster than the fused one.

    `prepare` gives the two, the fused one first. It is called only the first time that this shape
    is timed on this kind of card.
    """

    def measure() -> bool:
        fused_product, dense_product = prepare()
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        flush = torch.zeros(2 * cache_bytes // 4, device=device)
        with cuda_graphs(device) as capture:
            flush_seconds = _seconds(capture, flush, lambda: None)
            fused_seconds = _seconds(capture, flush, fused_product) - flush_seconds
            dense_seconds = _seconds(capture, flush, dense_product) - flush_seconds
        return fused_seconds > _LEAST_GAIN * dense_seconds

    card = torch.cuda.get_device_name(device)
    bitsandbytes = import_module("bitsandbytes")
    libraries = f"torch {torch.__version__}, bitsandbytes {bitsandbytes.__version__}"
    return remembered(f"{card}, {libraries}: dense beats fused for {shape}", measure)


def _seconds(capture: Capture, flush: torch.Tensor, product: Call) -> float:
    """Time a product as a decode step runs it: in a graph, and with its weight not in L2 cache.

    Reading `flush` pushes the weight out of that cache.
    """

    def work() -> None:
        flush.sum()
        product()

    replay = capture(work)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    replay()
    events[0].record()
    for event in events[1:]:
        replay()
        event.record()
    events[-1].synchronize()
    milliseconds = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(milliseconds) / 1000
