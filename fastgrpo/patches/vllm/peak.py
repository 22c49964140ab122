"""The peak of a GPU's memory, without vLLM's KV cache while that is released.

vLLM unmaps the cache behind torch's back, so torch goes on counting it. Resetting torch's peak at each release would
be simpler, but the user and the benchmark read that peak too.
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
        """In bytes. It starts again when torch's peak is reset."""
        torchs_peak = torch.cuda.max_memory_allocated(self.index)
        if torchs_peak < self._torchs_peak:
            self._peak = 0
        # A peak that has not moved was reached before the last reading, perhaps with another share of it released.
        counted = torch.cuda.memory_allocated(self.index) if torchs_peak == self._torchs_peak else torchs_peak
        self._torchs_peak, self._peak = torchs_peak, max(self._peak, counted - self._released)
        return self._peak

    def set_released(self, size: int) -> None:
        """From now on, `size` of the bytes that torch counts are not on the GPU."""
        self.read()
        self._released = size


def peak_on(device: torch.device) -> Peak:
    return _peak_on(torch.cuda.current_device() if device.index is None else device.index)


_peak_on = cache(Peak)
