"""Looks up rows of a table in the host's pinned memory, which a GPU can read over the bus.

The host takes no part in it, so a CUDA graph can replay the launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.launching import launch

_COLUMNS = 1024  # that one program copies


@triton.jit
def rows_kernel(
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(ids_ptr + place).to(tl.int64)
    is_inside = column < tl.where((row >= 0) & (row < rows), WIDTH, 0)
    values = tl.load(table_ptr + row * WIDTH + column, mask=is_inside, other=float("nan"))
    tl.store(out_ptr + place * WIDTH + column, values, mask=column < WIDTH)


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """An id outside the table gives NaN, and reads nothing."""
    rows, width = table.shape
    out = ids.new_empty(*ids.shape, width, dtype=table.dtype)
    launch(
        rows_kernel,
        (ids.numel(), triton.cdiv(width, _COLUMNS)),
        out,
        table,
        ids.contiguous(),
        out,
        rows,
        WIDTH=width,
        BLOCK=_COLUMNS,
        num_warps=4,
    )
    return out
