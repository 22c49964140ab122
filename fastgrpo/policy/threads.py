"""On a CPU, uses only as many threads as other programs leave cores for.

Every operation waits for its slowest thread, so one thread that has to share its core holds up all
the others.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from fastgrpo.kernels.selfcheck import warn_once

_WINDOW_SECONDS = 0.5  # over which the load is averaged
_USERS_CHOICE = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


class _Reading(NamedTuple):
    time: float
    cores: int  # that this process may run on
    others_seconds: float  # that other programs have spent on them


def _read() -> _Reading:
    process = psutil.Process()
    times = psutil.cpu_times(percpu=True)
    allowed = set(range(len(times)))
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    busy = 0.0
    for index, core in enumerate(times):
        if index in allowed:
            busy += core.user + core.system + getattr(core, "nice", 0)
    own = process.cpu_times()
    ours = own.user + own.system + own.children_user + own.children_system
    return _Reading(time.monotonic(), len(allowed), busy - ours)


class Threads:
    def __init__(self) -> None:
        self._most: int | None = None  # torch's own setting, while we are changing it
        self._latest: _Reading | None = None
        self._free_cores = os.cpu_count() or 1

    @contextmanager
    def following_the_load(self, device: torch.device) -> Iterator[None]:
        """`adjust` works only inside the block. After it, torch has its own setting again."""
        if device.type != "cpu" or self._most or any(name in os.environ for name in _USERS_CHOICE):
            yield
            return
        most = torch.get_num_threads()
        self._most = most
        try:
            self.adjust()
            yield
        finally:
            self._most = None
            if torch.get_num_threads() != most:
                torch.set_num_threads(most)

    def adjust(self) -> None:
        if self._most is None:
            return
        if self._latest is None:
            self._latest = _read()
        elif time.monotonic() - self._latest.time >= _WINDOW_SECONDS:
            before = self._latest
            now = _read()
            load = (now.others_seconds - before.others_seconds) / (now.time - before.time)
            self._free_cores = round(now.cores - load)
            self._latest = now
        count = max(1, min(self._most, self._free_cores))
        if count < self._most:
            warn_once(
                "other programs are using the CPU, so fewer threads run while they do. That "
                "changes the last digits of results. For a run that repeats exactly, set "
                "OMP_NUM_THREADS."
            )
        if count != torch.get_num_threads():
            torch.set_num_threads(count)


THREADS = Threads()  # torch has one setting for the process.
