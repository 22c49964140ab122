"""Measures time and memory in the same way for every library."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn
from transformers import TrainerCallback


@dataclass(eq=False)
class Meter(TrainerCallback):
    """Times each of `steps`. The first warms up, and its gradient is kept for comparison."""

    steps: int
    seconds: list[float] = field(default_factory=list)
    gradient: Tensor | None = None

    def repeat(self, step: Callable[[], object]) -> None:
        """Runs and times `step`, where there is no trainer to invoke the callbacks."""
        for _ in range(self.steps):
            self.on_step_begin()
            step()
            self.on_step_end()

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._started = now()

    def on_pre_optimizer_step(self, *_: object, model: nn.Module, **__: object) -> None:
        if self.gradient is None:
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            self.gradient = torch.cat([gradient.flatten().cpu() for gradient in gradients])

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(now() - self._started)


def peak_bytes() -> int:
    """The peak memory of tensors on the GPU or, with no GPU, of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # `getrusage` would count the parent's memory from before the `exec`.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    meter = Meter(repeats)
    meter.repeat(work)
    return statistics.median(meter.seconds)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
