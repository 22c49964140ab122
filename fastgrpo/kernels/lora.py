"""A LoRA linear layer and a gated MLP, which keep only `x` and `x @ a.T` for the backward pass.

Their base weights are frozen. Unless it is asked to store them, the MLP works through its rows in
slices, so that its wide intermediates never exist for a whole sequence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastgrpo.kernels.backends import layer_code
from fastgrpo.kernels.layers_torch import FourBit
from fastgrpo.kernels.torch_settings import product_dtype, without_autocast

# The size of one slice's intermediate tensor. For an 8B model that is over 1,000 rows.
SLICE_ELEMENTS = 2**24
_ALIGNMENT = 8  # Tensor cores want rows that begin at a multiple of 16 bytes.


@dataclass(frozen=True)
class Projection:
    """`x @ weight.T + bias + scale * x @ a.T @ b.T`, with a frozen [outputs, inputs] `weight`."""

    weight: Tensor | FourBit
    bias: Tensor | None
    shape: tuple[int, int]
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 0.0


def lora_linear(x: Tensor, projection: Projection) -> Tensor:
    return _Linear.apply(x.to(product_dtype(x)), projection, projection.a, projection.b)


def lora_mlp(
    x: Tensor,
    gate: Projection,
    up: Projection,
    down: Projection,
    *,
    gelu: bool,
    stores: bool = False,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`.

    `stores` also saves `gate(x)` and `up(x)`, for a faster backward pass.
    """
    adapters = (gate.a, gate.b, up.a, up.b, down.a, down.b)
    stores = stores and torch.is_grad_enabled()
    return _Mlp.apply(x.to(product_dtype(x)), (gate, up, down), gelu, stores, *adapters)


class _CastProjection:
    """A projection that is dequantised and cast once, for one forward or backward call.

    `low` is always `x @ a.T`, [rows, rank]. Without an adapter its rank is 0.

    Adding the adapter's term to a product reads and writes that product again. In an MLP some
    products are several times as wide as their input. So as a 4-bit weight is written out, B is put
    beside it, or A below it, and one product adds both terms: `[x, low] @ [weight, b].T`.
    """

    def __init__(
        self, projection: Projection, a: Tensor | None, b: Tensor | None, like: Tensor
    ) -> None:
        self._bias = projection.bias
        self._scale = projection.scale
        self._adapter: tuple[Tensor, Tensor] | None = None
        if a is not None and b is not None:
            self._adapter = (a.to(like.dtype), b.to(like.dtype))
        self._with_b: Tensor | None = None  # [outputs, inputs + rank]
        self._with_a: Tensor | None = None  # [outputs + rank, inputs]
        self.gradients: list[Tensor | None] = [None, None]  # of a and b, summed in fp32
        if isinstance(projection.weight, Tensor):
            self._weight = projection.weight.to(like.dtype)
        else:
            self._weight = self._space_for(projection.shape, projection.weight.block, like)
            layer_code(like.device, like.dtype).dequantise(projection.weight, self._weight)

    def _space_for(self, shape: tuple[int, int], block: int, like: Tensor) -> Tensor:
        outputs, inputs = shape
        if self._adapter is None:
            return like.new_empty(shape)
        a, b = self._adapter
        if len(a) % _ALIGNMENT or inputs % block:
            return like.new_empty(shape)
        if outputs >= 2 * inputs:
            self._with_b = like.new_empty(outputs, inputs + len(a))
            self._with_b[:, inputs:] = b
            return self._with_b[:, :inputs]
        if inputs >= 2 * outputs:
            self._with_a = like.new_empty(outputs + len(a), inputs)
            self._with_a[outputs:] = a
            return self._with_a[:outputs]
        return like.new_empty(shape)

    def low(self, x: Tensor) -> Tensor:
        if self._adapter is None:
            return x.new_empty(len(x), 0)
        return x @ self._adapter[0].T

    def forward(self, x: Tensor, low: Tensor, out: Tensor | None = None) -> Tensor:
        if self._with_b is not None:
            return self._with_bias(torch.cat([x, low * self._scale], 1), self._with_b, out)
        out = self._with_bias(x, self._weight, out)
        if self._adapter:
            out.addmm_(low, self._adapter[1].T, alpha=self._scale)
        return out

    def low_gradient(self, upstream: Tensor) -> Tensor:
        """Before the adapter's scale."""
        if self._adapter is None:
            return upstream.new_empty(len(upstream), 0)
        return upstream @ self._adapter[1]

    def input_gradient(
        self, upstream: Tensor, grad_low: Tensor, out: Tensor | None = None
    ) -> Tensor:
        if self._with_a is not None:
            return torch.mm(torch.cat([upstream, grad_low * self._scale], 1), self._with_a, out=out)
        return self._add_adapters_share(torch.mm(upstream, self._weight, out=out), grad_low)

    def add_input_gradient(self, upstream: Tensor, grad_low: Tensor, total: Tensor) -> None:
        self._add_adapters_share(total.addmm_(upstream, self._weight), grad_low)

    def add_adapter_gradients(
        self, upstream: Tensor, grad_low: Tensor, x: Tensor, low: Tensor
    ) -> None:
        if not self._adapter:
            return
        for index, product in enumerate((grad_low.T @ x, upstream.T @ low)):
            part = product.float().mul_(self._scale)
            total = self.gradients[index]
            self.gradients[index] = part if total is None else total.add_(part)

    def _with_bias(self, x: Tensor, weight: Tensor, out: Tensor | None) -> Tensor:
        if self._bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(self._bias.to(x.dtype), x, weight.T, out=out)

    def _add_adapters_share(self, grad_x: Tensor, grad_low: Tensor) -> Tensor:
        if self._adapter:
            grad_x.addmm_(grad_low, self._adapter[0], alpha=self._scale)
        return grad_x


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, projection: Projection, a: Tensor | None, b: Tensor | None
    ) -> Tensor:
        ctx.projection = projection
        layer = _CastProjection(projection, a, b, x)
        out = x.new_empty(*x.shape[:-1], projection.shape[0])
        rows = _rows(x)
        with without_autocast(x):
            low = layer.low(rows)
            layer.forward(rows, low, _rows(out))
        ctx.save_for_backward(None if a is None else x, low, a, b)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, low, a, b = ctx.saved_tensors
        layer = _CastProjection(ctx.projection, a, b, upstream)
        rows = _rows(upstream)
        grad_x = None
        with without_autocast(upstream):
            grad_low = layer.low_gradient(rows)
            if any(ctx.needs_input_grad[2:]):
                layer.add_adapter_gradients(rows, grad_low, _rows(x), low)
            if ctx.needs_input_grad[0]:
                grad_x = layer.input_gradient(rows, grad_low).unflatten(0, upstream.shape[:-1])
        return grad_x, None, *layer.gradients


class _Mlp(torch.autograd.Function):
    """Saves each slice's three `low`s. With `stores`, one slice saves `gate(x)` and `up(x)` too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        projections: tuple[Projection, ...],
        gelu: bool,
        stores: bool,
        *adapters: Tensor | None,
    ) -> Tensor:
        rows = _rows(x)
        slices = [slice(None)] if stores else _slices(len(rows), projections[0].shape[0])
        ctx.projections = projections
        ctx.gelu = gelu
        ctx.slices = slices
        gate, up, down = _cast_projections(projections, adapters, x)
        code = layer_code(x.device, x.dtype)
        out = x.new_empty(*x.shape[:-1], projections[2].shape[0])

        def run_slice(inputs: Tensor, outputs: Tensor) -> list[Tensor]:
            gate_low = gate.low(inputs)
            up_low = up.low(inputs)
            inner = [gate.forward(inputs, gate_low), up.forward(inputs, up_low)]
            hidden = code.glu(*inner, gelu)
            down_low = down.low(hidden)
            down.forward(hidden, down_low, outputs)
            lows = [gate_low, up_low, down_low]
            return lows + inner if stores else lows

        saved = []
        with without_autocast(x):
            for part in slices:
                saved += run_slice(rows[part], _rows(out)[part])
        ctx.save_for_backward(x, *adapters, *saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        adapters = rest[:6]
        saved = rest[6:]
        gate, up, down = _cast_projections(ctx.projections, adapters, x)
        code = layer_code(x.device, x.dtype)
        grad_x = x.new_empty(x.shape)

        def run_slice(
            inputs: Tensor, grad_out: Tensor, grad_inputs: Tensor, own: Sequence[Tensor]
        ) -> None:
            gate_low, up_low, down_low, *inner = own
            if inner:  # They must stay as they are, since autograd may run this again.
                grad_gate, grad_up = map(torch.empty_like, inner)
            else:
                inner = [gate.forward(inputs, gate_low), up.forward(inputs, up_low)]
                grad_gate, grad_up = inner
            grad_down_low = down.low_gradient(grad_out)
            hidden = down.input_gradient(grad_out, grad_down_low)
            # This also overwrites `hidden`, which holds its gradient, with its value.
            code.glu_backward_(hidden, *inner, grad_gate, grad_up, ctx.gelu)
            down.add_adapter_gradients(grad_out, grad_down_low, hidden, down_low)

            grad_gate_low = gate.low_gradient(grad_gate)
            grad_up_low = up.low_gradient(grad_up)
            gate.add_adapter_gradients(grad_gate, grad_gate_low, inputs, gate_low)
            up.add_adapter_gradients(grad_up, grad_up_low, inputs, up_low)
            gate.input_gradient(grad_gate, grad_gate_low, grad_inputs)
            up.add_input_gradient(grad_up, grad_up_low, grad_inputs)

        count = len(saved) // len(ctx.slices)
        rows = _rows(x)
        grad_rows = _rows(upstream)
        with without_autocast(x):
            for index, part in enumerate(ctx.slices):
                own = saved[index * count : (index + 1) * count]
                run_slice(rows[part], grad_rows[part], _rows(grad_x)[part], own)
        return grad_x, None, None, None, *gate.gradients, *up.gradients, *down.gradients


def _cast_projections(
    projections: tuple[Projection, ...], adapters: Any, like: Tensor
) -> list[_CastProjection]:
    parts = zip(projections, adapters[::2], adapters[1::2], strict=True)
    return [_CastProjection(projection, a, b, like) for projection, a, b in parts]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _slices(rows: int, width: int) -> list[slice]:
    """They are about equally long, so that the last one is not too small to be efficient."""
    count = max(1, math.ceil(rows * width / SLICE_ELEMENTS))
    size = max(1, math.ceil(rows / count))
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]
