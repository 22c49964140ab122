"""The work that follows each matrix product in decoding, in torch. `epilogues_triton` must agree.

Each function first adds the LoRA term to the products that it is given, so LoRA's B needs no kernel
launch of its own.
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
    """An RMSNorm, which multiplies its normalised input by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float


def add_and_norm(residual: Tensor, update: Projected, norm: Norm) -> tuple[Tensor, Tensor]:
    """Add a block's output to the residual stream. Returns that sum, and its norm."""
    residual = (residual + _summed(update)).to(residual.dtype)
    return residual, layers_torch.rms_norm(residual, *norm)


def gated(gate: Projected, up: Projected, gelu: bool) -> Tensor:
    return layers_torch.glu(_summed(gate), _summed(up), gelu).to(gate.base.dtype)


def rotated(
    query: Projected,
    key: Projected,
    value: Projected,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Norm, Norm] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rotated queries and keys, and the values, each [rows, heads, size].

    `cos` and `sin` are [rows, size]. If `norms` are given, they normalise each query head and each
    key head before the rotation, as Qwen3 does.
    """
    by_head = (-1, cos.shape[1])
    queries = _summed(query).unflatten(1, by_head)
    keys = _summed(key).unflatten(1, by_head)
    values = _summed(value).unflatten(1, by_head)
    if norms:
        query_norm, key_norm = norms
        queries = layers_torch.rms_norm(queries, *query_norm)
        keys = layers_torch.rms_norm(keys, *key_norm)
    queries, keys = layers_torch.rope(queries, keys, cos, sin, backward=False)
    return queries.to(query.base.dtype), keys.to(key.base.dtype), values.to(value.base.dtype)


def _summed(x: Projected) -> Tensor:
    """`base + low @ b`, in fp32."""
    if x.low is None or x.b is None:
        return x.base.float()
    return x.base.to(torch.float32, copy=True).addmm_(x.low.float(), x.b.float())
