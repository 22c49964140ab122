"""A LoRA linear layer and a gated MLP on frozen weights, which keep only their inputs for backward.

The MLP works through its rows in slices, so its wide intermediates never exist for a whole sequence.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastgrpo.kernels.backends import layer_code
from fastgrpo.kernels.torch_settings import product_dtype, without_autocast

# The size of one slice's intermediate tensor. For an 8B model that is over 1,000 rows, enough to amortise dequantising.
SLICE_ELEMENTS = 2**24


@dataclass(frozen=True)
class Projection:
    """`x @ weight().T + bias + scale * x @ a.T @ b.T`."""

    weight: Callable[[], Tensor]  # Returns the frozen weight, in a buffer that any projection may overwrite next.
    bias: Tensor | None
    outputs: int
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0


def lora_linear(x: Tensor, projection: Projection) -> Tensor:
    return _Linear.apply(x.to(product_dtype(x)), projection, projection.a, projection.b)


def lora_mlp(
    x: Tensor, gate: Projection, up: Projection, down: Projection, *, gelu: bool, stores: bool = False
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`. `stores` also saves `gate(x)` and `up(x)`, for a faster backward."""
    adapters = (gate.a, gate.b, up.a, up.b, down.a, down.b)
    return _Mlp.apply(x.to(product_dtype(x)), (gate, up, down), gelu, stores and torch.is_grad_enabled(), *adapters)


class _CastProjection:
    """A projection for one forward or backward call, with its LoRA matrices cast to that call's dtype."""

    def __init__(self, projection: Projection, a: Tensor | None, b: Tensor | None, dtype: torch.dtype) -> None:
        self._projection, self._dtype = projection, dtype
        self._adapter = None if a is None or b is None else (a.to(dtype), b.to(dtype))
        self.gradients: list[Tensor | None] = [None, None]  # of a and b, summed in fp32

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        bias, weight = self._projection.bias, self._weight()
        out = torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias.to(x.dtype), x, weight.T, out=out)
        if self._adapter:
            a, b = self._adapter
            out.addmm_(x @ a.T, b.T, alpha=self._projection.scale)
        return out

    def input_gradient(self, upstream: Tensor, onto: Tensor | None = None) -> Tensor:
        result = upstream @ self._weight() if onto is None else onto.addmm_(upstream, self._weight())
        if self._adapter:
            a, b = self._adapter
            result.addmm_(upstream @ b, a, alpha=self._projection.scale)
        return result

    def add_adapter_gradients(self, upstream: Tensor, x: Tensor) -> None:
        if self._adapter:
            a, b = self._adapter
            for index, part in enumerate(((upstream @ b).T @ x, upstream.T @ (x @ a.T))):
                part, total = part.float().mul_(self._projection.scale), self.gradients[index]
                self.gradients[index] = part if total is None else total.add_(part)

    def _weight(self) -> Tensor:
        return self._projection.weight().to(self._dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, a: Tensor | None, b: Tensor | None) -> Tensor:
        ctx.projection = projection
        ctx.save_for_backward(None if a is None else x, a, b)
        out = x.new_empty(*x.shape[:-1], projection.outputs)
        with without_autocast(x):
            _CastProjection(projection, a, b, x.dtype).forward(_rows(x), _rows(out))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b = ctx.saved_tensors
        layer, rows = _CastProjection(ctx.projection, a, b, upstream.dtype), _rows(upstream)
        with without_autocast(upstream):
            if any(ctx.needs_input_grad[2:]):
                layer.add_adapter_gradients(rows, _rows(x))
            grad_x = layer.input_gradient(rows).unflatten(0, upstream.shape[:-1]) if ctx.needs_input_grad[0] else None
        return grad_x, None, *layer.gradients


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, projections: tuple[Projection, ...], gelu: bool, stores: bool, *adapters: Tensor | None
    ) -> Tensor:
        ctx.projections, ctx.gelu = projections, gelu
        stored: list[Tensor] = []
        gate, up, down = _cast_projections(projections, adapters, x.dtype)
        code, out = layer_code(x.device, x.dtype), x.new_empty(*x.shape[:-1], projections[2].outputs)
        with without_autocast(x):
            for inputs, outputs in _slices(projections[0].outputs, x, out):
                inner = gate.forward(inputs), up.forward(inputs)
                down.forward(code.glu(*inner, gelu), outputs)
                stored += inner * stores
                del inner
        ctx.save_for_backward(x, *adapters, *stored)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        (gate, up, down), stored = _cast_projections(ctx.projections, saved[:6], x.dtype), saved[6:]
        code, grad_x = layer_code(x.device, x.dtype), x.new_zeros(x.shape)

        def add_slice(inputs: Tensor, grad_out: Tensor, grad_inputs: Tensor) -> None:
            grad_gate, grad_up = (stored.pop(0).clone() if stored else layer.forward(inputs) for layer in (gate, up))
            hidden = down.input_gradient(grad_out)
            # This overwrites gate(x) and up(x) with their gradients, and the gradient of `hidden` with its value.
            code.glu_backward_(hidden, grad_gate, grad_up, ctx.gelu)
            down.add_adapter_gradients(grad_out, hidden)
            for layer, gradient in ((gate, grad_gate), (up, grad_up)):
                layer.add_adapter_gradients(gradient, inputs)
                layer.input_gradient(gradient, onto=grad_inputs)

        with without_autocast(x):
            for parts in _slices(ctx.projections[0].outputs, x, upstream, grad_x):
                add_slice(*parts)
        return grad_x, None, None, None, *gate.gradients, *up.gradients, *down.gradients


def _cast_projections(projections: tuple[Projection, ...], adapters: Any, dtype: torch.dtype) -> list[_CastProjection]:
    return [_CastProjection(*parts, dtype) for parts in zip(projections, adapters[::2], adapters[1::2], strict=True)]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _slices(width: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the rows into slices of about equal size, so that the last one is not too small to be efficient."""
    count = -(-len(_rows(tensors[0])) * width // SLICE_ELEMENTS)
    return zip(*(_rows(tensor).chunk(max(count, 1)) for tensor in tensors), strict=True)
