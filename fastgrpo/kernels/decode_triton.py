"""Attention for one new token per row, in two launches. `decode_torch` documents the call.

The first launch, in `decode_splits`, cuts each row's earlier tokens into splits, so that a small
batch still fills the GPU. The second merges the splits, attends to the new token and caches it. The
kernels read the lengths and the page table from tensors, so one CUDA graph can be replayed for
every token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.attention import AttentionOptions
from fastgrpo.kernels.cards import card_of
from fastgrpo.kernels.decode_splits import LOG2_E, NOTHING, dots_kernel, scaled, sums_kernel
from fastgrpo.kernels.decode_torch import Contexts
from fastgrpo.kernels.launching import launch

_ROWS = 8  # rows in a tile, chosen to match the usual number of completions for a prompt
# The most heads and query values per row in one program. More would not fit in registers.
_MOST_HEADS = 8
_MOST_COLUMNS = 1024
_MOST_SLOTS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 4
# The fewest tokens in a split of the longest row. Shorter ones cost more to join than to compute.
_FEWEST_TOKENS = 16


@triton.jit(do_not_specialize=["field_stride", "slots"])
def join_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    field_stride: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    SINKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    key_head = tl.program_id(1) // GROUP
    head = row * KEY_HEADS * GROUP + tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    query = tl.load(query_ptr + head * SIZE + column, mask=inside, other=0.0).to(tl.float32)
    key = tl.load(key_ptr + (row * KEY_HEADS + key_head) * SIZE + column, mask=inside, other=0.0)
    value = tl.load(
        value_ptr + (row * KEY_HEADS + key_head) * SIZE + column, mask=inside, other=0.0
    )

    own_offset = tl.load(rows_ptr + 2 * field_stride + row) - tl.load(rows_ptr + field_stride + row)
    page = tl.load(table_ptr + own_offset + tl.load(rows_ptr + 3 * field_stride + row))
    offsets = (page.to(tl.int64) * KEY_HEADS + key_head) * SIZE + column
    if tl.program_id(1) % GROUP == 0:
        tl.store(keys_ptr + offsets, key, mask=inside)
        tl.store(values_ptr + offsets, value, mask=inside)

    slot = head * slots + tl.arange(0, SLOTS)
    is_slot = tl.arange(0, SLOTS) < slots
    masses = tl.load(masses_ptr + slot, mask=is_slot, other=NOTHING)
    is_mean = is_slot[:, None] & inside
    means = tl.load(means_ptr + slot[:, None] * SIZE + column, mask=is_mean, other=0.0)
    score = scaled(tl.sum(query * key.to(tl.float32)), scale, softcap, CAPPED)
    sink = tl.load(sinks_ptr + tl.program_id(1)).to(tl.float32) * LOG2_E if SINKS else NOTHING
    peak = tl.maximum(tl.maximum(tl.max(masses), score), sink)
    weights = tl.exp2(masses - peak)
    own_weight = tl.exp2(score - peak)
    total = tl.sum(weights[:, None] * means.to(tl.float32), 0) + own_weight * value.to(tl.float32)
    mass = tl.sum(weights) + own_weight + tl.exp2(sink - peak)
    tl.store(out_ptr + head * SIZE + column, total / mass, mask=inside)


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    contexts: Contexts,
    options: AttentionOptions,
) -> Tensor:
    table = contexts.table
    rows = contexts.rows
    count, heads, size = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    block = max(16, triton.next_power_of_2(size))
    card = card_of(query.device)

    at_once = min(triton.next_power_of_2(group), _MOST_HEADS, max(1, _MOST_COLUMNS // block))
    if card.multiplies_on_tensor_cores(query.dtype):
        kernel = dots_kernel
        tiles = count
        kinds = 2  # The prompt has splits of its own.
        at_once = max(at_once, 16 // _ROWS)  # `tl.dot` takes no fewer than 16 queries.
        tuning = {"TOKENS": max(16, min(64, 4096 // block)), "num_warps": 4}
    else:
        kernel = sums_kernel
        tiles = triton.cdiv(count, _ROWS)
        kinds = 1
        warps = _ROWS * block * query.itemsize // 512  # Each thread loads 16 bytes.
        tuning = {"num_warps": max(1, min(8, warps))}
    programs = key_heads * triton.cdiv(group, at_once)
    wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors, tiles * programs)
    worthwhile = triton.cdiv(contexts.longest, kinds * _FEWEST_TOKENS)
    slots = kinds * min(wanted, worthwhile, _MOST_SLOTS // kinds)

    query = query.contiguous()
    key = key.contiguous()
    value = value.contiguous()
    means = query.new_empty(count, heads, slots, size)
    masses = query.new_empty(count, heads, slots, dtype=torch.float32)
    out = torch.empty_like(query)
    numbers = (options.scale, options.softcap or 1.0)
    shape = {
        "KEY_HEADS": key_heads,
        "GROUP": group,
        "SIZE": size,
        "CAPPED": options.softcap is not None,
    }
    launch(
        kernel,
        (tiles, programs, slots),
        means,
        query,
        keys,
        values,
        table,
        rows,
        means,
        masses,
        rows.stride(0),
        count,
        *numbers,
        options.window or 2**30,
        **shape,
        BLOCK=block,
        ROWS=_ROWS,
        HEADS=at_once,
        **tuning,
    )
    # Without sinks, `masses` fills in for a pointer that is never read.
    sinks = masses if options.sinks is None else options.sinks
    launch(
        join_kernel,
        (count, heads),
        out,
        query,
        key,
        value,
        keys,
        values,
        table,
        rows,
        means,
        masses,
        sinks,
        out,
        rows.stride(0),
        slots,
        *numbers,
        **shape,
        BLOCK=block,
        SLOTS=triton.next_power_of_2(slots),
        SINKS=options.sinks is not None,
        num_warps=4 if slots > 8 else 1,
    )
    return out
