"""Multiplies each row by the matrix of the expert that it was routed to, in 4 bits or not.

Rows come sorted by expert, and each expert's share is one matrix product. A 4-bit expert is
dequantised just before, and again in the backward pass, so only one is ever held in 16 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastgrpo.kernels.backends import layer_code
from fastgrpo.kernels.experts_torch import Stacked
from fastgrpo.kernels.torch_settings import without_autocast


def grouped_product(x: Tensor, matrices: Stacked, counts: Sequence[int]) -> Tensor:
    """`x` is [rows, inputs]. Its first `counts[0]` rows go to the first expert, and so on."""
    return _Grouped.apply(x.contiguous(), counts, *matrices)


def matrix_of(matrices: Stacked, expert: int, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]"""
    if matrices.scales is None:
        return matrices.weight[expert].to(dtype)
    out = matrices.weight.new_empty(matrices.shape[1:], dtype=dtype)
    layer_code(out.device, dtype).dequantise(matrices.four_bit(expert), out.view(-1))
    return out


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, counts: Sequence[int], weight: Tensor, *quantisation: Any
    ) -> Tensor:
        ctx.counts = counts
        ctx.quantisation = quantisation
        matrices = Stacked(weight, *quantisation)
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        out = x.new_empty(len(x), matrices.shape[1])
        parts = zip(x.split(counts), out.split(counts), strict=True)
        with without_autocast(x):
            for expert, (rows, results) in enumerate(parts):
                if len(rows):
                    torch.mm(rows, matrix_of(matrices, expert, x.dtype).T, out=results)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        matrices = Stacked(weight, *ctx.quantisation)
        grad_x = upstream.new_empty(len(upstream), matrices.shape[2])
        grad_weight = None
        if x is not None:  # It was saved because the weight trains.
            grad_weight = weight.new_zeros(weight.shape)
            inputs = x.split(ctx.counts)
        parts = zip(upstream.split(ctx.counts), grad_x.split(ctx.counts), strict=True)
        with without_autocast(upstream):
            for expert, (rows, results) in enumerate(parts):
                if len(rows) == 0:
                    continue
                torch.mm(rows, matrix_of(matrices, expert, upstream.dtype), out=results)
                if grad_weight is not None:
                    grad_weight[expert] = rows.T @ inputs[expert]
        return grad_x, None, grad_weight, None, None
