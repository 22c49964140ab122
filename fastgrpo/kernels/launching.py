"""Launches a Triton kernel."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *args: object, **options: object) -> None:
    """`output` is a tensor that the kernel writes. On `meta`, one operation on it stands for the launch."""
    if output.is_meta:
        output.zero_()
    elif all(grid):
        with torch.cuda.device_of(output):
            kernel[grid](*args, **options)
