"""What follows a decode step's matrix products, in torch: the twins of `epilogues_triton`.

Each function first adds the adapter's share to the products that it is given, so that takes no launch of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastgrpo.kernels import layers_torch


class Projected(NamedTuple):
    """The output of a linear layer with LoRA, before it is added up: `base + low @ b`."""

    base: Tensor  # [rows, outputs]
    low: Tensor | None = None  # [rows, rank]: the input times A
    b: Tensor | None = None  # [rank, outputs], contiguous and already scaled


class Norm(NamedTuple):
    """RMSNorm, with `offset + weight` for its gain."""

    weight: Tensor
    eps: float
    offset: float


def add_and_norm(residual: Tensor, update: Projected, norm: Norm) -> tuple[Tensor, Tensor]:
    """The residual stream with a block's output added, and the next block's input."""
    residual = (residual + _summed(update)).to(residual.dtype)
    return residual, layers_torch.rms_norm(residual, *norm)


def gated(gate: Projected, up: Projected, gelu: bool) -> Tensor:
    return layers_torch.glu(_summed(gate), _summed(up), gelu).to(gate.base.dtype)


def rotated(
    query: Projected, key: Projected, value: Projected, cos: Tensor, sin: Tensor, norms: tuple[Norm, Norm] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention's inputs, each [rows, heads, size]. `cos` and `sin` are [rows, size].

    `norms` are for each head of the queries and of the keys, before the rotation, as in Qwen3.
    """
    queries, keys, values = (_summed(x).unflatten(1, (-1, cos.shape[1])) for x in (query, key, value))
    if norms:
        queries, keys = layers_torch.rms_norm(queries, *norms[0]), layers_torch.rms_norm(keys, *norms[1])
    queries, keys = layers_torch.rope(queries, keys, cos, sin, backward=False)
    return queries.to(query.base.dtype), keys.to(key.base.dtype), values.to(value.base.dtype)


def _summed(x: Projected) -> Tensor:
    """In fp32, and always a new tensor."""
    total = x.base.to(torch.float32, copy=True)
    return total if x.low is None or x.b is None else total.addmm_(x.low.float(), x.b.float())
