"""The work after each matrix product in decoding. `epilogues_torch` is the reference."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.epilogues_torch import Norm, Projected
from fastgrpo.kernels.launching import launch
from fastgrpo.kernels.layers_triton import GELU_CUBIC, GELU_SLOPE

# The tile of one program of `gated_kernel`. Its rows share each piece of B that it loads.
_ROWS = 8
_COLUMNS = 256


@triton.jit
def _lora_term(low_ptr: tl.tensor, b_ptr: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(low_ptr).to(tl.float32) * tl.load(b_ptr, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _summed(
    base_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    base_stride: tl.tensor,
    low_stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """`base + low @ b` in fp32. Every row must be valid, and `inside` masks the columns."""
    total = tl.load(base_ptr + row * base_stride + column, mask=inside, other=0.0).to(tl.float32)
    low_ptr = low_ptr + row * low_stride
    b_ptr = b_ptr + column
    for first in range(0, RANK - RANK % 8, 8):  # Unrolled by eight, so that the loads overlap.
        for index in tl.static_range(8):
            total += _lora_term(low_ptr + first + index, b_ptr + (first + index) * WIDTH, inside)
    for rank in tl.static_range(RANK - RANK % 8, RANK):
        total += _lora_term(low_ptr + rank, b_ptr + rank * WIDTH, inside)
    return total


@triton.jit
def add_and_norm_kernel(
    base_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    base_stride: tl.tensor,
    low_stride: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    new_residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    places = row * WIDTH + column
    x = _summed(base_ptr, low_ptr, b_ptr, base_stride, low_stride, row, column, inside, WIDTH, RANK)
    residual = tl.load(residual_ptr + places, mask=inside, other=0.0).to(tl.float32)
    x = (x + residual).to(out_ptr.dtype.element_ty)
    tl.store(new_residual_ptr + places, x, mask=inside)
    x = x.to(tl.float32)
    weight = tl.load(weight_ptr + column, mask=inside, other=0.0).to(tl.float32) + offset
    out_ptr += places
    tl.store(out_ptr, x * (1.0 / tl.sqrt(tl.sum(x * x) / WIDTH + eps)) * weight, mask=inside)


@triton.jit(do_not_specialize=["count"])
def gated_kernel(
    gate_ptr: tl.tensor,
    gate_low_ptr: tl.tensor,
    gate_b_ptr: tl.tensor,
    gate_stride: tl.tensor,
    gate_low_stride: tl.tensor,
    up_ptr: tl.tensor,
    up_low_ptr: tl.tensor,
    up_b_ptr: tl.tensor,
    up_stride: tl.tensor,
    up_low_stride: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_RANK: tl.constexpr,
    UP_RANK: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(wanted, count - 1)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = column < WIDTH
    gate = _summed(
        gate_ptr,
        gate_low_ptr,
        gate_b_ptr,
        gate_stride,
        gate_low_stride,
        row,
        column,
        inside,
        WIDTH,
        GATE_RANK,
    )
    up = _summed(
        up_ptr, up_low_ptr, up_b_ptr, up_stride, up_low_stride, row, column, inside, WIDTH, UP_RANK
    )
    z = gate  # Both activations are gate * sigmoid(z).
    if GELU:
        z = GELU_SLOPE * gate * (1.0 + GELU_CUBIC * gate * gate)
    result = gate / (1.0 + tl.exp(-tl.maximum(z, -80.0))) * up
    tl.store(out_ptr + row * WIDTH + column, result, mask=inside & (wanted < count))


@triton.jit
def _finish_head(
    base_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    base_stride: tl.tensor,
    low_stride: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    head: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMS: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    half = tl.arange(0, 2)[:, None]
    # The head's two halves lie one above the other.
    within = half * (SIZE // 2) + tl.arange(0, BLOCK)[None, :]
    inside = within < (half + 1) * (SIZE // 2)
    column = head * SIZE + within
    x = _summed(
        base_ptr, low_ptr, b_ptr, base_stride, low_stride, row, column, inside, HEADS * SIZE, RANK
    )
    if NORMS:
        weight = tl.load(weight_ptr + within, mask=inside, other=0.0).to(tl.float32) + offset
        x = x * (1.0 / tl.sqrt(tl.sum(tl.sum(x * x, 1)) / SIZE + eps)) * weight
    if ROTATES:
        cos = tl.load(cos_ptr + row * SIZE + within, mask=inside, other=0.0).to(tl.float32)
        sin = tl.load(sin_ptr + row * SIZE + within, mask=inside, other=0.0).to(tl.float32)
        first = tl.sum(tl.where(half == 0, x, 0.0), 0)
        second = tl.sum(tl.where(half == 1, x, 0.0), 0)
        x = x * cos + tl.where(half == 0, -second[None, :], first[None, :]) * sin
    tl.store(out_ptr + row * (HEADS * SIZE) + column, x, mask=inside)


@triton.jit
def rotated_kernel(
    query_ptr: tl.tensor,
    query_low_ptr: tl.tensor,
    query_b_ptr: tl.tensor,
    query_stride: tl.tensor,
    query_low_stride: tl.tensor,
    key_ptr: tl.tensor,
    key_low_ptr: tl.tensor,
    key_b_ptr: tl.tensor,
    key_stride: tl.tensor,
    key_low_stride: tl.tensor,
    value_ptr: tl.tensor,
    value_low_ptr: tl.tensor,
    value_b_ptr: tl.tensor,
    value_stride: tl.tensor,
    value_low_stride: tl.tensor,
    query_weight_ptr: tl.tensor,
    query_eps: tl.tensor,
    query_offset: tl.tensor,
    key_weight_ptr: tl.tensor,
    key_eps: tl.tensor,
    key_offset: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERY_RANK: tl.constexpr,
    KEY_RANK: tl.constexpr,
    VALUE_RANK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """One program for each row and head: the query heads, then the key heads, then the values'."""
    head = tl.program_id(1)
    if head < HEADS:
        _finish_head(
            query_ptr,
            query_low_ptr,
            query_b_ptr,
            query_stride,
            query_low_stride,
            query_weight_ptr,
            queries_ptr,
            cos_ptr,
            sin_ptr,
            head,
            query_eps,
            query_offset,
            HEADS,
            QUERY_RANK,
            SIZE,
            BLOCK,
            NORMS=NORMS,
            ROTATES=True,
        )
    elif head < HEADS + KEY_HEADS:
        _finish_head(
            key_ptr,
            key_low_ptr,
            key_b_ptr,
            key_stride,
            key_low_stride,
            key_weight_ptr,
            keys_ptr,
            cos_ptr,
            sin_ptr,
            head - HEADS,
            key_eps,
            key_offset,
            KEY_HEADS,
            KEY_RANK,
            SIZE,
            BLOCK,
            NORMS=NORMS,
            ROTATES=True,
        )
    else:
        _finish_head(
            value_ptr,
            value_low_ptr,
            value_b_ptr,
            value_stride,
            value_low_stride,
            key_weight_ptr,
            values_ptr,
            cos_ptr,
            sin_ptr,
            head - HEADS - KEY_HEADS,
            0.0,
            0.0,
            KEY_HEADS,
            VALUE_RANK,
            SIZE,
            BLOCK,
            NORMS=False,
            ROTATES=False,
        )


def add_and_norm(residual: Tensor, update: Projected, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = residual.shape
    new_residual = torch.empty_like(residual)
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    launch(
        add_and_norm_kernel,
        (rows,),
        out,
        *_arguments(update),
        residual,
        norm.weight,
        new_residual,
        out,
        norm.eps,
        norm.offset,
        WIDTH=width,
        RANK=_rank(update),
        BLOCK=block,
        num_warps=min(16, max(1, block // 256)),
    )
    return new_residual, out


def gated(gate: Projected, up: Projected, gelu: bool) -> Tensor:
    rows, width = gate.base.shape
    out = gate.base.new_empty(rows, width)
    launch(
        gated_kernel,
        (triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS)),
        out,
        *_arguments(gate),
        *_arguments(up),
        out,
        rows,
        WIDTH=width,
        GATE_RANK=_rank(gate),
        UP_RANK=_rank(up),
        GELU=gelu,
        ROWS=_ROWS,
        BLOCK=_COLUMNS,
        num_warps=2,
    )
    return out


def rotated(
    query: Projected,
    key: Projected,
    value: Projected,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Norm, Norm] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, size = cos.shape
    cos = cos.contiguous()
    sin = sin.contiguous()
    heads = query.base.shape[1] // size
    key_heads = key.base.shape[1] // size
    queries = query.base.new_empty(rows, heads, size)
    keys = key.base.new_empty(rows, key_heads, size)
    values = value.base.new_empty(rows, value.base.shape[1] // size, size)
    unused = Norm(cos, 0.0, 0.0)
    query_norm, key_norm = norms or (unused, unused)
    launch(
        rotated_kernel,
        (rows, heads + 2 * key_heads),
        queries,
        *_arguments(query),
        *_arguments(key),
        *_arguments(value),
        *query_norm,
        *key_norm,
        cos,
        sin,
        queries,
        keys,
        values,
        HEADS=heads,
        KEY_HEADS=key_heads,
        QUERY_RANK=_rank(query),
        KEY_RANK=_rank(key),
        VALUE_RANK=_rank(value),
        SIZE=size,
        BLOCK=triton.next_power_of_2(size // 2),
        NORMS=norms is not None,
        num_warps=1,
    )
    return queries, keys, values


def _arguments(x: Projected) -> tuple[Any, ...]:
    """The kernel's arguments for `x`. Without an adapter, `base` fills in for unread pointers."""
    if x.low is None or x.b is None:
        return x.base, x.base, x.base, x.base.stride(0), x.base.stride(0)
    return x.base, x.low, x.b, x.base.stride(0), x.low.stride(0)


def _rank(x: Projected) -> int:
    return 0 if x.b is None else len(x.b)
