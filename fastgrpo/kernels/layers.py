"""RMSNorm, RoPE and gated activations with autograd. Each saves at most its inputs."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastgrpo.kernels import layers_torch
from fastgrpo.kernels.backends import layer_code
from fastgrpo.kernels.torch_settings import needs_gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """`x / rms(x) * (offset + weight)`, in the dtype of `x`."""
    code = layer_code(x.device, x.dtype)
    x = x.contiguous()
    if needs_gradient(x, weight):
        return _RmsNorm.apply(code, x, weight, eps, offset)
    return code.rms_norm(x, weight, eps, offset)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [batch, heads, tokens, size].

    `cos` and `sin` are [batch or 1, tokens, size].
    """
    code = layer_code(query.device, query.dtype)
    if needs_gradient(query, key):
        return _Rope.apply(code, query, key, cos, sin)
    return _rotate(code, query, key, cos, sin, backward=False)


def glu(gate: Tensor, up: Tensor, *, gelu: bool) -> Tensor:
    """SwiGLU, or with `gelu` GeGLU."""
    code = layer_code(gate.device, gate.dtype)
    gate = gate.contiguous()
    up = up.contiguous()
    if needs_gradient(gate, up):
        return _Glu.apply(code, gate, up, gelu)
    return code.glu(gate, up, gelu)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, code: ModuleType, x: Tensor, weight: Tensor, eps: float, offset: float
    ) -> Tensor:
        ctx.code = code
        ctx.eps = eps
        ctx.offset = offset
        ctx.save_for_backward(x, weight)
        return code.rms_norm(x, weight, eps, offset)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_weight = None
        if ctx.needs_input_grad[2]:
            products = x * layers_torch.inverse_rms(x.float(), ctx.eps) * upstream
            grad_weight = products.reshape(-1, len(weight)).sum(0).to(weight.dtype)
        grad_x = ctx.code.rms_norm_backward(upstream.contiguous(), x, weight, ctx.eps, ctx.offset)
        return None, grad_x, grad_weight, None, None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, code: ModuleType, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.code = code
        ctx.save_for_backward(cos, sin)
        return _rotate(code, query, key, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grad_query, grad_key = _rotate(ctx.code, grad_query, grad_key, cos, sin, backward=True)
        return None, grad_query, grad_key, None, None


def _rotate(
    code: ModuleType, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, backward: bool
) -> tuple[Tensor, Tensor]:
    """Apply RoPE to token-major views. A linear layer's output has that layout without a copy."""
    batch, _, tokens, _ = query.shape
    heads = [x.transpose(1, 2).contiguous().flatten(0, 1) for x in (query, key)]
    angles = [x.expand(batch, -1, -1).contiguous().flatten(0, 1) for x in (cos, sin)]
    rotated = code.rope(*heads, *angles, backward)
    query, key = (x.unflatten(0, (batch, tokens)).transpose(1, 2) for x in rotated)
    return query, key


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, code: ModuleType, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.code = code
        ctx.gelu = gelu
        ctx.save_for_backward(gate, up)
        return code.glu(gate, up, gelu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.empty_like(gate)
        grad_up = torch.empty_like(up)
        # The kernel overwrites `upstream`, so it gets a copy.
        upstream = upstream.clone(memory_format=torch.contiguous_format)
        ctx.code.glu_backward_(upstream, gate, up, grad_gate, grad_up, ctx.gelu)
        return None, grad_gate, grad_up, None
