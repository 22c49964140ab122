"""RMSNorm, RoPE, SwiGLU, GeGLU and dequantisation in fp32 torch. `layers_triton` must agree."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class FourBit(NamedTuple):
    """A flat weight as bitsandbytes stores it. With `outer_scales`, each scale is one byte."""

    packed: Tensor  # two weights in each byte, the first in the high half
    values: Tensor  # what each of the 16 codes stands for
    block: int
    scales: Tensor
    outer_block: int = 1
    outer_scales: Tensor | None = None
    scale_values: Any = None  # what each of the scales' 256 codes stands for
    scale_offset: Any = None


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """`x / rms(x) * (offset + weight)`, for contiguous rows."""
    x32 = x.float()
    unit = x32 * inverse_rms(x32, eps)
    gain = weight.float() + offset if offset else weight
    return unit.mul_(gain).to(x.dtype)


def rms_norm_backward(
    upstream: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float
) -> Tensor:
    scale = inverse_rms(x.float(), eps)
    unit = x * scale
    grad = upstream * (weight.float() + offset)
    along_unit = (grad * unit).mean(-1, keepdim=True)
    return grad.addcmul_(unit, along_unit, value=-1).mul_(scale).to(x.dtype)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool
) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [tokens, heads, size], and `cos` and `sin` are [tokens, size]."""
    sin_1, sin_2 = sin.float()[:, None].chunk(2, -1)
    cos = cos.float()[:, None]
    # What the other half is multiplied by, before it is added into the first and the second half.
    if backward:
        into_1 = sin_2
        into_2 = -sin_1
    else:
        into_1 = -sin_1
        into_2 = sin_2

    def rotate(x: Tensor) -> Tensor:
        result = x * cos
        first, second = x.chunk(2, -1)
        result[..., : first.shape[-1]].addcmul_(second, into_1)
        result[..., first.shape[-1] :].addcmul_(first, into_2)
        return result.to(x.dtype)

    return rotate(query), rotate(key)


def glu(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """`silu(gate) * up`, or with `gelu` the same with GELU's tanh form."""
    return _activated(gate.float(), gelu).mul_(up).to(gate.dtype)


def glu_backward_(
    upstream: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, grad_up: Tensor, gelu: bool
) -> None:
    """Write the two gradients, which may be `gate` and `up` themselves.

    `upstream` is overwritten with the forward pass's result.
    """
    x32 = gate.float()
    grad = upstream.float() * up
    active = _activated(x32, gelu)
    if gelu:
        grad_gate.copy_(torch.ops.aten.gelu_backward(grad, x32, approximate="tanh"))
    else:
        grad_gate.copy_(torch.ops.aten.silu_backward(grad, x32))
    torch.mul(active, upstream, out=grad)
    upstream.copy_(active.mul_(up))
    grad_up.copy_(grad)


def block_scales(weight: FourBit) -> Tensor:
    """The scale of each block in fp32, dequantised if the scales are stored quantised."""
    if weight.outer_scales is None:
        return weight.scales
    outer = weight.outer_scales.repeat_interleave(weight.outer_block)[: len(weight.scales)]
    return weight.scale_values[weight.scales.int()] * outer + weight.scale_offset


def dequantise(weight: FourBit, out: Tensor) -> None:
    """`out` is contiguous, or a matrix of whole blocks with a gap after each row."""
    scales = block_scales(weight)
    # The two weights that each byte stands for.
    pairs = torch.cartesian_prod(weight.values, weight.values)
    blocks = pairs.index_select(0, weight.packed.int()).view(len(scales), weight.block)
    out.copy_(blocks.mul_(scales[:, None]).view_as(out))


def _activated(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)
