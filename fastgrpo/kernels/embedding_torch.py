"""Looks up rows of a table in the host's memory. `embedding_triton` must agree."""

from torch import Tensor


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """The result is on the device of `ids`. The host waits for the device, to read the ids."""
    return table[ids.to(table.device)].to(ids.device)
