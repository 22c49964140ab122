"""Catches running out of memory, so that the work can be tried again in smaller parts."""

import gc
import re
from contextlib import AbstractContextManager

import torch

# cuBLAS, Triton and the CPU's allocator raise a plain RuntimeError.
_SIGNS = re.compile("out of memory|ALLOC_FAILED|can't allocate memory", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _SIGNS.search(str(error)) is not None


class OutOfMemoryGuard(AbstractContextManager["OutOfMemoryGuard"]):
    """A `with` block that ends quietly if it runs out of memory. Ask `ran_out` after it."""

    _caught = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._caught = error is not None and is_out_of_memory(error)
        return self._caught

    def ran_out(self) -> bool:
        """Also frees the failed work's tensors, which the traceback held until the block ended."""
        if self._caught:
            gc.collect()
            torch.cuda.empty_cache()
        return self._caught
