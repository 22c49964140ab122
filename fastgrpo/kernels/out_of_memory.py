"""Turns running out of memory into a result, so that the work can be tried again in smaller parts."""

import gc
import re
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")

# cuBLAS, Triton and the CPU's allocator raise a plain RuntimeError.
_SIGNS = re.compile("out of memory|ALLOC_FAILED|can't allocate memory", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _SIGNS.search(str(error)) is not None
    )


def unless_out_of_memory(work: Callable[[], Result]) -> Result | None:
    """The result, or None once the memory that the attempt held is free again."""
    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # Only now has the traceback let go of the frames, and so of their tensors.
    torch.cuda.empty_cache()
    return None
