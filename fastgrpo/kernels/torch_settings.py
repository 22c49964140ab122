"""Reads torch's autograd and autocast state, and changes its global settings for a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor


def needs_gradient(*tensors: Tensor | None) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def product_dtype(x: Tensor, weight: Tensor | None = None) -> torch.dtype:
    """The dtype to multiply in: autocast's if that is on, or else the wider of the inputs'."""
    if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)


def without_autocast(tensor: Tensor) -> torch.autocast:
    """Turn autocast off on this tensor's device, because the kernels choose their own precision."""
    device_type = "cpu" if tensor.is_meta else tensor.device.type  # `meta` has no autocast.
    return torch.autocast(device_type, enabled=False)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA off cuDNN, which it prefers on an H100. cuDNN plans anew for each length."""
    cuda = torch.backends.cuda
    was_enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Multiply fp32 matrices in full precision inside the block. TF32 is only as precise as fp16.

    torch has an older and a newer setting for TF32, and raises on reading the older one if the two
    disagree.
    """
    backends = (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None))
    newer = [(backend, getattr(backend, "fp32_precision", None)) for backend in backends]
    older = "highest"
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    with ExitStack() as stack:
        if older != "highest" or any(precision in ("tf32", "bf16") for _, precision in newer):
            for backend, precision in newer:
                if precision is not None:
                    stack.callback(setattr, backend, "fp32_precision", precision)
            stack.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        yield
