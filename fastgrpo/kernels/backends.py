"""Chooses between a module of Triton kernels and the torch module with the same functions."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Literal

import torch

from fastgrpo.kernels import probes
from fastgrpo.kernels.selfcheck import verified
from fastgrpo.kernels.transform import Transform

Backend = Literal["auto", "triton", "torch"]


def choose_backend(
    backend: Backend, device: torch.device, dtype: torch.dtype, transform: Transform
) -> ModuleType:
    """For the head: `tiles_triton` or `tiles_torch`."""
    if backend == "torch":
        return _module("tiles", "torch")
    if backend == "auto":
        probe = probes.capped_tiles if transform.softcap else probes.tiles
        return _checked_module("tiles", "head kernel", probe, device, dtype)
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}.")
    if importlib.util.find_spec("triton") is None:
        raise ImportError(
            "backend='triton' needs Triton. Run `pip install triton`, or pass backend='auto'."
        )
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"backend='triton' needs CUDA tensors, and these are on {device}. "
            "Pass backend='auto', or start Python with TRITON_INTERPRET=1."
        )
    return _module("tiles", "triton")


@functools.cache
def _module(family: str, kind: str) -> ModuleType:
    return importlib.import_module(f"fastgrpo.kernels.{family}_{kind}")


@functools.cache
def _triton_applies(device: torch.device) -> bool:
    """`meta` stands for the GPU that `fastgrpo plan` plans for."""
    if device.type not in ("cuda", "meta"):
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return False
    return importlib.util.find_spec("triton") is not None


def _checked_module(
    family: str,
    title: str,
    probe: Callable[..., list[torch.Tensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> ModuleType:
    def check() -> None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            fast = probe(_module(family, "triton"), device, dtype)
            plain = probe(_module(family, "torch"), device, dtype)
        for ours, theirs in zip(fast, plain, strict=True):
            # Triton's interpreter, and half-precision attention in torch, round more than once.
            tolerance = 4 * torch.finfo(theirs.dtype).eps + 1e-4
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)

    path = f"the Triton {title} for {dtype}"
    if _triton_applies(device) and verified(path, check, device, probe, fallback="plain torch"):
        return _module(family, "triton")
    return _module(family, "torch")


# Each takes a device and a dtype, and returns the module to use.
layer_code = functools.partial(_checked_module, "layers", "layer kernels", probes.layers)
decode_code = functools.partial(_checked_module, "decode", "decode attention", probes.decode)
sink_decode_code = functools.partial(
    _checked_module, "decode", "decode attention with sinks", probes.decode_with_sinks
)
epilogue_code = functools.partial(
    _checked_module, "epilogues", "decode epilogues", probes.epilogues
)
expert_code = functools.partial(_checked_module, "experts", "product of experts", probes.experts)
embedding_code = functools.partial(
    _checked_module, "embedding", "lookup in pinned memory", probes.embedding
)
sampling_code = functools.partial(_checked_module, "sampling", "sampler", probes.sampling)
