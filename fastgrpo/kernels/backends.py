"""Chooses between the Triton kernels and their torch twins."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType
from typing import Literal

import torch

from fastgrpo.kernels import tiles_torch
from fastgrpo.kernels.selfcheck import passes
from fastgrpo.kernels.transform import TILE_WIDTH, Transform

Backend = Literal["auto", "triton", "torch"]


def choose_backend(backend: Backend, device: torch.device, dtype: torch.dtype, transform: Transform) -> ModuleType:
    """`tiles_triton` or `tiles_torch`, which have the same functions."""
    if backend == "torch":
        return tiles_torch
    if backend == "auto":
        usable = _triton_applies(device) and _triton_passes(device, dtype, transform.softcap is not None)
        return _triton() if usable else tiles_torch
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}.")
    if importlib.util.find_spec("triton") is None:
        raise ImportError("backend='triton' needs Triton. Run `pip install triton`, or pass backend='auto'.")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"backend='triton' needs CUDA tensors, and these are on {device}. "
            "Pass backend='auto', or start Python with TRITON_INTERPRET=1."
        )
    return _triton()


def _triton() -> ModuleType:
    return importlib.import_module("fastgrpo.kernels.tiles_triton")


@functools.cache
def _triton_applies(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (7, 0)
        and importlib.util.find_spec("triton") is not None
    )


@functools.cache
def _triton_passes(device: torch.device, dtype: torch.dtype, capped: bool) -> bool:
    def check() -> None:
        transform = Transform(logit_scale=1.5, softcap=8.0 if capped else None, temperature=0.7)
        logits, gaps = torch.randn(2, 3, TILE_WIDTH - 16, generator=torch.Generator().manual_seed(0)).to(device)
        targets = torch.tensor([-1, 5, TILE_WIDTH], device=device)
        for name, second in (("logprob_tile", targets), ("kl_tile", gaps / 4)):
            for backward in (dtype, None):
                (summary, tiles), (twin_summary, twin_tiles) = (
                    getattr(module, name)(logits * 2, second.clone(), transform, backward)
                    for module in (_triton(), tiles_torch)
                )
                torch.testing.assert_close(summary, twin_summary, rtol=1e-4, atol=1e-4)
                torch.testing.assert_close(tiles, twin_tiles, rtol=2 * torch.finfo(dtype).eps + 1e-4, atol=1e-3)

    return passes(f"the Triton head kernel for {dtype}", check, fallback="its torch twin")
