"""RMSNorm, RoPE, SwiGLU, GeGLU and dequantisation in Triton. `layers_torch` is the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.launching import launch
from fastgrpo.kernels.layers_torch import FourBit

_ELEMENTS = 2048  # that one program handles, unless a single row is longer
HEADS_AT_ONCE = tl.constexpr(8)
# 2 * sqrt(2 / pi), since 1 + tanh(x) = 2 * sigmoid(2x).
GELU_SLOPE = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def rms_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    places = row * WIDTH + column

    x = tl.load(x_ptr + places, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32) + offset
    scale = 1.0 / tl.sqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    unit = x * scale
    if BACKWARD:
        grad = tl.load(upstream_ptr + places, mask=inside, other=0.0).to(tl.float32) * weight
        result = (grad - unit * (tl.sum(grad * unit, 1)[:, None] / WIDTH)) * scale
    else:
        result = unit * weight
    tl.store(out_ptr + places, result, mask=inside)


@triton.jit
def _rotate(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cos_1: tl.tensor,
    cos_2: tl.tensor,
    into_1: tl.tensor,
    into_2: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (column < HALF)
    places = (tl.program_id(0).to(tl.int64) * HEADS + head) * (2 * HALF) + column
    first = tl.load(x_ptr + places, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(x_ptr + places + HALF, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + places, first * cos_1 + second * into_1, mask=inside)
    tl.store(out_ptr + places + HALF, second * cos_2 + first * into_2, mask=inside)


@triton.jit
def rope_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    new_query_ptr: tl.tensor,
    new_key_ptr: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    places = tl.program_id(0).to(tl.int64) * (2 * HALF) + column
    cos_1 = tl.load(cos_ptr + places, mask=column < HALF, other=0.0).to(tl.float32)
    cos_2 = tl.load(cos_ptr + places + HALF, mask=column < HALF, other=0.0).to(tl.float32)
    sin_1 = tl.load(sin_ptr + places, mask=column < HALF, other=0.0).to(tl.float32)
    sin_2 = tl.load(sin_ptr + places + HALF, mask=column < HALF, other=0.0).to(tl.float32)
    if BACKWARD:
        into_1 = sin_2
        into_2 = -sin_1
    else:
        into_1 = -sin_1
        into_2 = sin_2
    _rotate(query_ptr, new_query_ptr, cos_1, cos_2, into_1, into_2, HEADS, HALF, BLOCK)
    _rotate(key_ptr, new_key_ptr, cos_1, cos_2, into_1, into_2, KEY_HEADS, HALF, BLOCK)


@triton.jit
def glu_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    GELU: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    gate = tl.load(gate_ptr + places, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + places, mask=inside, other=0.0).to(tl.float32)

    # Both activations are gate * sigmoid(z).
    z = gate
    slope = 1.0
    if GELU:
        z = GELU_SLOPE * gate * (1.0 + GELU_CUBIC * gate * gate)
        slope = GELU_SLOPE * (1.0 + 3.0 * GELU_CUBIC * gate * gate)
    share = 1.0 / (1.0 + tl.exp(-tl.maximum(z, -80.0)))
    active = gate * share
    if BACKWARD:
        upstream = tl.load(out_ptr + places, mask=inside, other=0.0).to(tl.float32)
        tl.store(
            grad_gate_ptr + places,
            upstream * up * (share + active * (1.0 - share) * slope),
            mask=inside,
        )
        tl.store(grad_up_ptr + places, upstream * active, mask=inside)
    tl.store(out_ptr + places, active * up, mask=inside)


@triton.jit
def dequantise_kernel(
    packed_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    outer_scales_ptr: tl.tensor,
    scale_values_ptr: tl.tensor,
    scale_offset_ptr: tl.tensor,
    out_ptr: tl.tensor,
    blocks: tl.tensor,
    NESTED: tl.constexpr,
    OUTER_BLOCK: tl.constexpr,
    BLOCKS_IN_ROW: tl.constexpr,
    GAP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = block < blocks
    scale = tl.load(scales_ptr + block, mask=inside, other=0)
    if NESTED:
        outer = tl.load(outer_scales_ptr + block // OUTER_BLOCK, mask=inside, other=0.0)
        scale = tl.load(scale_values_ptr + scale.to(tl.int32)) * outer + tl.load(scale_offset_ptr)
    column = tl.arange(0, BLOCK)[None, :]
    byte = tl.load(packed_ptr + block * (BLOCK // 2) + column // 2, mask=inside, other=0)
    byte = byte.to(tl.int32)
    code = tl.where(column % 2 == 0, byte >> 4, byte & 15)
    if GAP:
        out_ptr += block // BLOCKS_IN_ROW * GAP
    tl.store(out_ptr + block * BLOCK + column, tl.load(values_ptr + code) * scale, mask=inside)


def dequantise(weight: FourBit, out: Tensor) -> None:
    at_once = max(1, _ELEMENTS // weight.block)
    is_nested = weight.outer_scales is not None
    if is_nested:
        nested = (weight.outer_scales, weight.scale_values, weight.scale_offset)
    else:
        nested = (weight.scales, weight.scales, weight.scales)  # They are not read.
    blocks_in_row = 1
    gap = 0
    if not out.is_contiguous():
        blocks_in_row = out.shape[1] // weight.block
        gap = out.stride(0) - out.shape[1]
    launch(
        dequantise_kernel,
        (triton.cdiv(len(weight.scales), at_once),),
        out,
        weight.packed,
        weight.values,
        weight.scales,
        *nested,
        out,
        len(weight.scales),
        NESTED=is_nested,
        OUTER_BLOCK=weight.outer_block,
        BLOCKS_IN_ROW=blocks_in_row,
        GAP=gap,
        ROWS=at_once,
        BLOCK=weight.block,
        num_warps=8,
    )


def rms_norm_backward(
    upstream: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float
) -> Tensor:
    return rms_norm(x, weight, eps, offset, upstream)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float, upstream: Tensor | None = None
) -> Tensor:
    out = torch.empty_like(x)
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    rows = x.numel() // width
    at_once = max(1, _ELEMENTS // block)
    launch(
        rms_norm_kernel,
        (triton.cdiv(rows, at_once),),
        out,
        x,
        weight,
        x if upstream is None else upstream,
        out,
        rows,
        eps,
        offset,
        WIDTH=width,
        BACKWARD=upstream is not None,
        ROWS=at_once,
        BLOCK=block,
        num_warps=min(16, max(4, block // 512)),
    )
    return out


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool
) -> tuple[Tensor, Tensor]:
    tokens, heads, size = query.shape
    new_query = torch.empty_like(query)
    new_key = torch.empty_like(key)
    launch(
        rope_kernel,
        (tokens, triton.cdiv(heads, HEADS_AT_ONCE.value)),
        new_query,
        query,
        key,
        cos,
        sin,
        new_query,
        new_key,
        HEADS=heads,
        KEY_HEADS=key.shape[1],
        HALF=size // 2,
        BACKWARD=backward,
        BLOCK=triton.next_power_of_2(size // 2),
        num_warps=4,
    )
    return new_query, new_key


def glu(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    out = torch.empty_like(gate)
    # `gate` and `up` fill in for their gradients, which are not written.
    _glu((gate, up, gate, up, out), gelu, backward=False)
    return out


def glu_backward_(
    upstream: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, grad_up: Tensor, gelu: bool
) -> None:
    _glu((gate, up, grad_gate, grad_up, upstream), gelu, backward=True)


def _glu(tensors: tuple[Tensor, ...], gelu: bool, *, backward: bool) -> None:
    count = tensors[0].numel()
    launch(
        glu_kernel,
        (triton.cdiv(count, _ELEMENTS),),
        tensors[-1],
        *tensors,
        count,
        GELU=gelu,
        BACKWARD=backward,
        BLOCK=_ELEMENTS,
        num_warps=8,
    )
