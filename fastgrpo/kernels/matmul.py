"""Matrix products with fp32 results. Rounding logits to bf16 moves a log-prob by up to 0.07."""

import functools

import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor, *, may_round: bool = True) -> Tensor:
    """`a @ b` in fp32.

    Where cuBLAS cannot write fp32, a product of half-precision matrices is rounded to half, because
    fp32 operands would leave the tensor cores idle. `may_round=False` uses fp32 operands anyway,
    for a product that might overflow.
    """
    if a.dtype != torch.float32 and has_fp32_output(a.device, a.dtype):
        return torch.mm(a, b, out_dtype=torch.float32)
    if may_round and not widens_operands(a.device, a.dtype):
        return torch.mm(a, b).float()
    return torch.mm(a.float(), b.float())


def widens_operands(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `matmul` makes fp32 copies of its operands."""
    return dtype != torch.float32 and device.type == "cpu"


@functools.cache
def has_fp32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.mm` takes `out_dtype` here: from torch 2.8, on CUDA, and not on every card."""
    odd = torch.ones(8, 2049, device=device, dtype=dtype)  # No half type can hold the sum, 2049.
    try:
        product = torch.mm(odd, odd.T, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return _is_exact(product)


def _is_exact(product: Tensor) -> bool:
    return bool((product == 2049).all())
