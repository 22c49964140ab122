"""Times bitsandbytes' fused 4-bit product against a product with a dequantised copy, on the user's GPU.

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
    """`prepare` gives the fused product and the dense one. It is called only the first time on this kind of card."""

    def measure() -> bool:
        products = prepare()
        flush = torch.zeros(
            2 * torch.cuda.get_device_properties(device).L2_cache_size // 4, device=device
        )
        with cuda_graphs(device) as capture:
            alone = _seconds(capture, flush, lambda: None)
            fused, dense = (_seconds(capture, flush, product) - alone for product in products)
        return fused > _LEAST_GAIN * dense

    libraries = (
        f"torch {torch.__version__}, bitsandbytes {import_module('bitsandbytes').__version__}"
    )
    return remembered(
        f"{torch.cuda.get_device_name(device)}, {libraries}: dense beats fused for {shape}", measure
    )


def _seconds(capture: Capture, flush: torch.Tensor, product: Call) -> float:
    """As in a decode step: inside a graph, and with none of the weight in the GPU's cache, which `flush` fills."""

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
    return (
        statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        / 1000
    )
