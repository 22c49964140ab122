"""Tracks a GPU's peak memory use, not counting vLLM's KV cache while the cache is released.

vLLM unmaps the cache without telling torch, so torch goes on counting it. Resetting torch's peak at
each release would be simpler, but the user and the benchmark read that peak too.
"""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass
class Peak:
    index: int  # of the GPU
    _released: int = 0
    _torchs_peak: int = 0  # at the last reading
    _peak: int = 0

    def read(self) -> int:
        """Returns the peak in bytes. It is reset whenever torch's own peak is reset."""
        torchs_peak = torch.cuda.max_memory_allocated(self.index)
        if torchs_peak < self._torchs_peak:
            self._peak = 0
        if torchs_peak == self._torchs_peak:
            # This peak predates the last reading, when another amount may have been released.
            counted = torch.cuda.memory_allocated(self.index)
        else:
            counted = torchs_peak
        self._torchs_peak = torchs_peak
        self._peak = max(self._peak, counted - self._released)
        return self._peak

    def set_released(self, size: int) -> None:
        """From now on, `size` of the bytes that torch counts are not on the GPU."""
        self.read()
        self._released = size


def peak_on(device: torch.device) -> Peak:
    if device.index is None:
        return _peak_on(torch.cuda.current_device())
    return _peak_on(device.index)


_peak_on = cache(Peak)
