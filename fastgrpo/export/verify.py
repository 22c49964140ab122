"""Checks that a file holds the trained weights, on a few rows of each tensor that has changed."""

from collections.abc import Callable

from torch import Tensor

from fastgrpo.export.change import ROWS, Change
from fastgrpo.export.weights import ExportError, Weight


def check_written(change: Change, read: Callable[[Weight], Tensor], tolerance: float) -> None:
    """`read` gives a tensor's first rows from the file, which may round them by `tolerance`."""
    for sample in change.samples:
        written = read(sample)[:ROWS].float().cpu()
        if not (written - sample.value).norm() <= tolerance * sample.value.norm():
            raise ExportError(
                f"{sample.name} was written incorrectly. Nothing was saved; try save_lora."
            )
