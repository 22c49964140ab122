"""What the simulated card is doing now, and counts of what it has done."""

import threading
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    """These only grow, so a test reads them before and after, to show that a path really ran."""

    captures: int = 0
    replays: int = 0
    waits: int = 0  # times that the host waited for the GPU
    pinned_buffers: int = 0
    launches: Counter = field(
        default_factory=Counter
    )  # of Triton kernels, by name, with those in a replayed graph


class _State(threading.local):
    tape = None  # while a graph is captured
    stream = None  # the current one, unless that is the default
    sync_debug_mode = 0
    # Where the torch function that is running puts its results. With None, they follow each operator's inputs.
    destination = None


counts = Counts()
state = _State()


def wait(reason):
    """The host waits for the GPU, which is an error while a graph is captured and in the sync debug mode."""
    if state.tape is not None:
        raise RuntimeError(
            f"CUDA error: operation not permitted when stream is capturing ({reason})"
        )
    if state.sync_debug_mode == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")
    counts.waits += 1
