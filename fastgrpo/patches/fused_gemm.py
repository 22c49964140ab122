"""Asks bitsandbytes whether it would multiply by a 4-bit weight as it is stored, or dequantise it first.

It calls the private function with which bitsandbytes' CUDA backend decides. Without that function, the answer is no.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fastgrpo.kernels.cards import Card, card_of
from fastgrpo.patches.attributes import replaced


def has_fused_gemm(
    device: torch.device, dtype: torch.dtype, rows: int, outputs: int, inputs: int, block: int
) -> bool:
    """Whether a fused kernel multiplies `rows` rows by an [outputs, inputs] weight with a scale per `block` values."""
    is_gpu = device.type in ("cuda", "meta")
    return (
        is_gpu
        and inputs % block == 0
        and _fuses(card_of(device), device.index or 0, dtype, rows, outputs, inputs)
    )


@functools.cache
def _fuses(
    card: Card, index: int, dtype: torch.dtype, rows: int, outputs: int, inputs: int
) -> bool:
    if (backend := _cuda_backend()) is None:
        return False
    rule: Callable[..., bool] = inspect.unwrap(
        backend._gemm_4bit_use_custom_fn
    )  # Its cache ignores the GPU.
    with replaced(backend, _gpu_dispatch_props=lambda _: (card.multiprocessors, *card.capability)):
        return rule(index, dtype, rows, outputs, inputs)


@functools.cache
def _cuda_backend() -> Any:
    """Import bitsandbytes' CUDA backend. For counting work on `meta`, stub the function that CPU-only torch lacks."""
    has_cuda = hasattr(torch._C, "_cuda_getCurrentRawStream")
    try:
        with nullcontext() if has_cuda else replaced(torch._C, _cuda_getCurrentRawStream=None):
            backend = importlib.import_module("bitsandbytes.backends.cuda.ops")
    except ImportError:
        return None
    return (
        backend
        if {"_gemm_4bit_use_custom_fn", "_gpu_dispatch_props"} <= vars(backend).keys()
        else None
    )
