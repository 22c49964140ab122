"""The cards for which a step's time is modelled from its counted kernel launches."""

from collections.abc import Iterable

from benchmarks.counter import Launch
from fastgrpo.kernels.cards import T4, Card, Rates

LAUNCH_SECONDS = 2e-6  # assumed for each kernel in a CUDA graph, besides its work

CARDS = {
    "T4": T4,
    "V100": Card((7, 0), 80),
    "RTX 4090": Card((8, 9), 128),
    "H100": Card((9, 0), 132),
}


def modelled_seconds(launches: Iterable[Launch], rates: Rates) -> float:
    return sum(_seconds(launch, rates) for launch in launches)


def _seconds(launch: Launch, rates: Rates) -> float:
    """A launch takes as long as its bytes or its arithmetic would, whichever is longer."""
    flops_a_second = rates.flops if launch.on_tensor_cores else rates.plain_flops
    return LAUNCH_SECONDS + max(launch.bytes / rates.bytes, launch.flops / flops_a_second)
