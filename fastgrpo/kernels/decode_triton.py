"""Attention for one new token a row, in two launches. `decode_torch` says what it takes and returns.

The first cuts each row's earlier tokens into splits, so that a small batch still fills the GPU. One program serves all
the query heads of a key head, and reads the prompt from its group's one copy. The second joins the splits, adds the
new token and stores it. Lengths come from memory, so one CUDA graph serves every step. There is no `tl.dot`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.launching import launch

_PROGRAMS = 256  # enough for any GPU
_MOST_SPLITS = 16
_MOST_HEADS = 8  # With 16, Triton would turn the products into `tl.dot`.
_PRODUCTS = 8192  # in registers at once
NOTHING = tl.constexpr(-1e30)


@triton.jit
def _capped(scores: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        e = tl.exp(-2.0 * tl.abs(scores) / softcap)
        scores = tl.where(scores < 0.0, -softcap, softcap) * (1.0 - e) / (1.0 + e)
    return scores


@triton.jit
def split_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    field_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, split = tl.program_id(0), tl.program_id(2)
    key_head = tl.program_id(1) % KEY_HEADS
    member = tl.program_id(1) // KEY_HEADS * HEADS + tl.arange(0, HEADS)
    head = (row * KEY_HEADS + key_head) * GROUP + member
    column = tl.arange(0, BLOCK)
    is_real = (member < GROUP)[:, None] & (column < SIZE)[None, :]
    query = tl.load(query_ptr + head[:, None] * SIZE + column[None, :], mask=is_real, other=0.0).to(tl.float32) * scale

    prompt_start = tl.load(rows_ptr + row)
    prompt_length = tl.load(rows_ptr + field_stride + row)
    own_offset = tl.load(rows_ptr + 2 * field_stride + row) - prompt_length
    position = tl.load(rows_ptr + 3 * field_stride + row)
    first = tl.maximum(position - window + 1, 0)
    span = (position - first + SPLITS - 1) // SPLITS
    start = first + split * span
    stop = tl.minimum(start + span, position)

    peak = tl.full((HEADS,), NOTHING, tl.float32)
    mass = tl.zeros((HEADS,), tl.float32)
    total = tl.zeros((HEADS, BLOCK), tl.float32)
    while start < stop:
        seen = start + tl.arange(0, TOKENS)
        place = seen + tl.where(seen < prompt_length, prompt_start, own_offset)
        offsets = (place[:, None] * KEY_HEADS + key_head) * SIZE + column[None, :]
        inside = (seen < stop)[:, None] & (column < SIZE)[None, :]
        keys = tl.load(keys_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        values = tl.load(values_ptr + offsets, mask=inside, other=0.0).to(tl.float32)

        scores = _capped(tl.sum(query[:, None, :] * keys[None, :, :], 2), softcap, CAPPED)
        scores = tl.where((seen < stop)[None, :], scores, NOTHING)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        mass = mass * kept + tl.sum(weights, 1)
        total = total * kept[:, None] + tl.sum(weights[:, :, None] * values[None, :, :], 1)
        peak = new_peak
        start += TOKENS

    mass = tl.maximum(mass, 1e-30)
    slot = head * SPLITS + split
    tl.store(means_ptr + slot[:, None] * SIZE + column[None, :], total / mass[:, None], mask=is_real)
    tl.store(masses_ptr + slot, peak + tl.log(mass), mask=member < GROUP)


@triton.jit
def join_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    out_ptr: tl.tensor,
    field_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, key_head = tl.program_id(0), tl.program_id(1) // GROUP
    head = row * KEY_HEADS * GROUP + tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    query = tl.load(query_ptr + head * SIZE + column, mask=inside, other=0.0).to(tl.float32) * scale
    key = tl.load(key_ptr + (row * KEY_HEADS + key_head) * SIZE + column, mask=inside, other=0.0)
    value = tl.load(value_ptr + (row * KEY_HEADS + key_head) * SIZE + column, mask=inside, other=0.0)

    own_offset = tl.load(rows_ptr + 2 * field_stride + row) - tl.load(rows_ptr + field_stride + row)
    offsets = ((own_offset + tl.load(rows_ptr + 3 * field_stride + row)) * KEY_HEADS + key_head) * SIZE + column
    if tl.program_id(1) % GROUP == 0:
        tl.store(keys_ptr + offsets, key, mask=inside)
        tl.store(values_ptr + offsets, value, mask=inside)

    slot = head * SPLITS + tl.arange(0, SPLITS)
    masses = tl.load(masses_ptr + slot)
    means = tl.load(means_ptr + slot[:, None] * SIZE + column[None, :], mask=inside[None, :], other=0.0)
    score = _capped(tl.sum(query * key.to(tl.float32)), softcap, CAPPED)
    peak = tl.maximum(tl.max(masses), score)
    weights, own_weight = tl.exp(masses - peak), tl.exp(score - peak)
    total = tl.sum(weights[:, None] * means, 0) + own_weight * value.to(tl.float32)
    tl.store(out_ptr + head * SIZE + column, total / (tl.sum(weights) + own_weight), mask=inside)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, rows: Tensor, longest: int,
    options: AttentionOptions,
) -> Tensor:  # fmt: skip
    (count, heads, size), key_heads = query.shape, key.shape[1]
    group, block = heads // key_heads, triton.next_power_of_2(size)
    at_once = min(triton.next_power_of_2(group), _MOST_HEADS)
    programs = key_heads * triton.cdiv(group, at_once)
    splits = min(triton.next_power_of_2(triton.cdiv(_PROGRAMS, count * programs)), _MOST_SPLITS)

    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    means = query.new_empty(count, heads, splits, size, dtype=torch.float32)
    masses, out = means.new_empty(count, heads, splits), torch.empty_like(query)
    numbers = (rows.stride(0), options.scale, options.softcap or 1.0)
    shape = {"KEY_HEADS": key_heads, "GROUP": group, "SIZE": size, "CAPPED": options.softcap is not None}
    shape |= {"SPLITS": splits, "BLOCK": block}
    launch(
        split_kernel, (count, programs, splits), means,
        query, keys, values, rows, means, masses, *numbers, options.window or 2**30,
        **shape, HEADS=at_once, TOKENS=min(32, max(4, _PRODUCTS // (at_once * block))), num_warps=8,
    )  # fmt: skip
    launch(
        join_kernel, (count, heads), out,
        query, key, value, keys, values, rows, means, masses, out, *numbers, **shape, num_warps=4,
    )  # fmt: skip
    return out
