"""Looks up rows of a table that stays in the host's memory. `embedding_triton` must give the same results."""

from torch import Tensor


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """The result is on the device of `ids`. This version waits for the device, to read the ids on the host."""
    return table[ids.to(table.device)].to(ids.device)
