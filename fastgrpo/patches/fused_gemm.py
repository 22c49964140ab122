"""Asks bitsandbytes whether it multiplies by a 4-bit weight as stored, or dequantises it first.

It calls the private function with which bitsandbytes' CUDA backend decides. Without that function,
the answer is no.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from fastgrpo.kernels.cards import Card, card_of
from fastgrpo.patches.attributes import replaced


def has_fused_gemm(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, inputs: int, block: int
) -> bool:
    """Whether a fused kernel multiplies `rows` rows by an [outputs, inputs] weight.

    The weight has one scale for every `block` values.
    """
    if device.type != "cuda" or inputs % block != 0:
        return False
    return _fuses(card_of(device), device.index or 0, dtype, rows, outputs, inputs)


@functools.cache
def _fuses(
    card: Card, index: int, dtype: torch.dtype, rows: int, outputs: int, inputs: int
) -> bool:
    backend = _cuda_backend()
    if backend is None:
        return False
    # bitsandbytes' own cache of the answers ignores which GPU they are for.
    rule: Callable[..., bool] = inspect.unwrap(backend._gemm_4bit_use_custom_fn)
    with replaced(backend, _gpu_dispatch_props=lambda _: (card.multiprocessors, *card.capability)):
        return rule(index, dtype, rows, outputs, inputs)


@functools.cache
def _cuda_backend() -> Any:
    """bitsandbytes' CUDA backend, or None if it lacks the functions that we need."""
    with ExitStack() as stack:
        # The import needs a function that CPU-only torch lacks. A stub lets us count on `meta`.
        if not hasattr(torch._C, "_cuda_getCurrentRawStream"):
            stack.enter_context(replaced(torch._C, _cuda_getCurrentRawStream=None))
        try:
            backend = importlib.import_module("bitsandbytes.backends.cuda.ops")
        except ImportError:
            return None
    if {"_gemm_4bit_use_custom_fn", "_gpu_dispatch_props"} <= vars(backend).keys():
        return backend
    return None
