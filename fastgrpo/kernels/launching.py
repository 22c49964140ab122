"""Launches a Triton kernel."""

from typing import Any

import torch
from torch import Tensor

# Triton 3.9 warns that it will stop fusing products and sums unless asked.
_DEFAULTS = {"enable_fp_fusion": True}


def launch(
    kernel: Any, grid: tuple[int, ...], output: Tensor, *args: object, **options: object
) -> None:
    """Run `kernel` on the device of `output`, a tensor that it writes.

    Nothing runs on `meta`, where `fastgrpo plan` needs only the shapes of the outputs.
    """
    if output.is_meta or 0 in grid:
        return
    with torch.cuda.device_of(output):
        kernel[grid](*args, **(_DEFAULTS | options))
