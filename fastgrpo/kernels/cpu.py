"""Finds out whether this CPU multiplies faster in bf16, which needs instructions for it."""

import functools
import platform
import time
from pathlib import Path

import torch

from fastgrpo.util.user_cache import remembered

_LEAST_GAIN = 1.5  # which pays for the casts
_SHAPE = (256, 1024, 1024)  # rows, inputs and outputs
_REPEATS = 5


def is_bf16_faster() -> bool:
    return remembered(question(), _measure)


@functools.cache
def question() -> str:
    return f"{_description()}, torch {torch.__version__}: bf16 beats fp32"


def _measure() -> bool:
    return _seconds(torch.float32) > _LEAST_GAIN * _seconds(torch.bfloat16, give_up=0.1)


def _seconds(dtype: torch.dtype, give_up: float = float("inf")) -> float:
    """The fastest of a few products, since other programs can only slow one down."""
    rows, inputs, outputs = _SHAPE
    x = torch.ones(rows, inputs, dtype=dtype, device="cpu")
    weight = torch.ones(outputs, inputs, dtype=dtype, device="cpu")
    times: list[float] = []
    with torch.autocast("cpu", enabled=False):
        while len(times) < 2 or (len(times) < _REPEATS and min(times) < give_up):
            start = time.perf_counter()
            torch.mm(x, weight.T)
            times.append(time.perf_counter() - start)
    return min(times)


def _description() -> str:
    """Machines with different CPUs may share a home folder, and a host's name."""
    listing = Path("/proc/cpuinfo")
    if not listing.exists():
        return platform.processor()
    lines = listing.read_text().splitlines()
    names = ("model name", "flags", "Features")
    distinct = {line for line in lines if line.startswith(names)}
    return " ".join(sorted(distinct))
