"""The first launch of decode attention, in two versions: with tensor cores and without.

Each program attends over one split (a range) of the earlier tokens, for all the query heads of one
key head. For each query it writes the weighted mean of the values and the log of the weights' sum.
Neighbouring rows form a tile, and one program handles a prompt that they share, so that the prompt
is read from memory only once. Each token's page comes from the page table.
"""

import triton
import triton.language as tl

NOTHING = tl.constexpr(-1e30)
# Scores are in base 2, because a GPU's native exponential is exp2.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def scaled(
    products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    if CAPPED:
        e = tl.exp(tl.abs(products) * (-2.0 * scale / softcap))
        scores = tl.where(products < 0.0, -softcap, softcap) * LOG2_E * (1.0 - e) / (1.0 + e)
    else:
        scores = products * (scale * LOG2_E)
    return scores


@triton.jit
def _page(
    table_ptr: tl.tensor,
    seen: tl.tensor,
    position: tl.tensor,
    prompt_start: tl.tensor,
    prompt_length: tl.tensor,
    own_offset: tl.tensor,
) -> tl.tensor:
    entry = seen + tl.where(seen < prompt_length, prompt_start, own_offset)
    return tl.load(table_ptr + entry, mask=seen < position, other=0)


@triton.jit(do_not_specialize=["field_stride", "count"])
def sums_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    field_stride: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Without tensor cores. A tile's rows advance side by side, two tokens at a time.

    Tensors are [heads, rows, size]. Everything is loaded and stored as [1, rows, size], so that
    Triton spreads rows and columns over the threads and keeps all heads in each. Threads then
    exchange values only to sum a product.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :, None]
    key_head = tl.program_id(1) % KEY_HEADS
    first_member = tl.program_id(1) // KEY_HEADS * HEADS
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    member = tl.arange(0, HEADS)[:, None, None]
    column = tl.arange(0, BLOCK)[None, None, :]
    first_head = (row * KEY_HEADS + key_head) * GROUP + first_member
    real_heads = tl.where(row < count, GROUP - first_member, 0)
    inside = column < SIZE
    query = tl.zeros((HEADS, ROWS, BLOCK), tl.float32)
    for index in tl.static_range(HEADS):
        is_real = inside & (index < real_heads)
        one = tl.load(query_ptr + (first_head + index) * SIZE + column, mask=is_real, other=0.0)
        query = tl.where(member == index, one.to(tl.float32), query)

    prompt_start = tl.load(rows_ptr + row, mask=row < count, other=0).to(tl.int32)
    prompt_length = tl.load(rows_ptr + field_stride + row, mask=row < count, other=0).to(tl.int32)
    own_start = tl.load(rows_ptr + 2 * field_stride + row, mask=row < count, other=0).to(tl.int32)
    own_offset = own_start - prompt_length
    position = tl.load(rows_ptr + 3 * field_stride + row, mask=row < count, other=0).to(tl.int32)
    first = tl.maximum(position - window + 1, 0)
    rounds = tl.cdiv(tl.max(tl.reshape(position - first, (ROWS,))), 2 * splits)
    seen = first + split * 2 * rounds
    keys_ptr = keys_ptr + key_head * SIZE + column
    values_ptr = values_ptr + key_head * SIZE + column

    peak = tl.full((HEADS, ROWS, 1), NOTHING / 2, tl.float32)
    mass = tl.zeros((HEADS, ROWS, 1), tl.float32)
    total = tl.zeros((HEADS, ROWS, BLOCK), tl.float32)
    page_1 = _page(table_ptr, seen, position, prompt_start, prompt_length, own_offset)
    page_2 = _page(table_ptr, seen + 1, position, prompt_start, prompt_length, own_offset)
    while rounds > 0:
        has_1 = seen < position
        has_2 = seen + 1 < position
        place_1 = page_1.to(tl.int64) * (KEY_HEADS * SIZE)
        place_2 = page_2.to(tl.int64) * (KEY_HEADS * SIZE)
        # Load the next round's pages now, so that no load of keys waits for the page table.
        page_1 = _page(table_ptr, seen + 2, position, prompt_start, prompt_length, own_offset)
        page_2 = _page(table_ptr, seen + 3, position, prompt_start, prompt_length, own_offset)
        key_1 = tl.load(keys_ptr + place_1, mask=has_1 & (column < SIZE), other=0.0).to(tl.float32)
        key_2 = tl.load(keys_ptr + place_2, mask=has_2 & (column < SIZE), other=0.0).to(tl.float32)
        value_1 = tl.load(values_ptr + place_1, mask=has_1 & (column < SIZE), other=0.0)
        value_1 = value_1.to(tl.float32)
        value_2 = tl.load(values_ptr + place_2, mask=has_2 & (column < SIZE), other=0.0)
        value_2 = value_2.to(tl.float32)

        product_1 = tl.sum(query * key_1, 2, keep_dims=True)
        score_1 = tl.where(has_1, scaled(product_1, scale, softcap, CAPPED), NOTHING)
        product_2 = tl.sum(query * key_2, 2, keep_dims=True)
        score_2 = tl.where(has_2, scaled(product_2, scale, softcap, CAPPED), NOTHING)
        new_peak = tl.maximum(peak, tl.maximum(score_1, score_2))
        kept = tl.exp2(peak - new_peak)
        weight_1 = tl.exp2(score_1 - new_peak)
        weight_2 = tl.exp2(score_2 - new_peak)
        mass = tl.fma(mass, kept, weight_1 + weight_2)
        total = total * kept + weight_1 * value_1 + weight_2 * value_2
        peak = new_peak
        seen += 2
        rounds -= 1

    mass = tl.maximum(mass, 1e-30)
    mean = total * (1.0 / mass)
    log_mass = peak + tl.log2(mass)
    for index in tl.static_range(HEADS):
        slot = (first_head + index) * splits + split
        is_real = inside & (index < real_heads)
        one = tl.sum(tl.where(member == index, mean, 0.0), 0, keep_dims=True)
        tl.store(means_ptr + slot * SIZE + column, one, mask=is_real)
    is_head = member < real_heads
    tl.store(masses_ptr + (first_head + member) * splits + split, log_mass, mask=is_head)


@triton.jit(do_not_specialize=["field_stride", "count"])
def dots_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    field_stride: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """On tensor cores. Half of the splits cover the prompt, and the rest cover the completion.

    When several rows of a tile share a prompt, the first of them attends over it for them all.
    """
    row = tl.program_id(0)
    key_head = tl.program_id(1) % KEY_HEADS
    first_member = tl.program_id(1) // KEY_HEADS * HEADS
    prompt_start = tl.load(rows_ptr + row)
    prompt_length = tl.load(rows_ptr + field_stride + row)
    keys_ptr = keys_ptr + key_head * SIZE
    values_ptr = values_ptr + key_head * SIZE
    if tl.program_id(2) < tl.num_programs(2) // 2:
        rows = row // ROWS * ROWS + tl.arange(0, ROWS * HEADS) // HEADS
        members = first_member + tl.arange(0, ROWS * HEADS) % HEADS
        shares = tl.load(rows_ptr + rows, mask=rows < count, other=-1) == prompt_start
        lengths = tl.load(rows_ptr + field_stride + rows, mask=rows < count, other=-1)
        shares &= lengths == prompt_length
        if tl.min(tl.where(shares, rows, count)) == row:
            positions = tl.load(rows_ptr + 3 * field_stride + rows, mask=shares, other=0)
            firsts = tl.where(shares, tl.maximum(positions - window + 1, 0), prompt_length)
            _attend_by_dots(
                query_ptr,
                keys_ptr,
                values_ptr,
                means_ptr,
                masses_ptr,
                (rows * KEY_HEADS + key_head) * GROUP + members,
                shares & (members < GROUP),
                firsts,
                prompt_length,
                table_ptr + prompt_start,
                scale,
                softcap,
                KEY_HEADS,
                SIZE,
                CAPPED,
                BLOCK,
                ROWS * HEADS,
                TOKENS,
            )
    else:
        position = tl.load(rows_ptr + 3 * field_stride + row)
        member = tl.arange(0, 16)  # `tl.dot` needs 16 or more.
        first = tl.zeros((16,), tl.int64) + tl.maximum(position - window + 1, prompt_length)
        own_offset = tl.load(rows_ptr + 2 * field_stride + row) - prompt_length
        _attend_by_dots(
            query_ptr,
            keys_ptr,
            values_ptr,
            means_ptr,
            masses_ptr,
            (row * KEY_HEADS + key_head) * GROUP + first_member + member,
            (member < HEADS) & (first_member + member < GROUP),
            first,
            position,
            table_ptr + own_offset,
            scale,
            softcap,
            KEY_HEADS,
            SIZE,
            CAPPED,
            BLOCK,
            16,
            TOKENS,
        )


@triton.jit
def _attend_by_dots(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    means_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    head: tl.tensor,
    is_real: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    pages_ptr: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Each query attends from its `first` position to `end`. `pages_ptr` lists their pages."""
    column = tl.arange(0, BLOCK)[None, :]
    splits = tl.num_programs(2) // 2
    first = tl.minimum(first, end).to(tl.int32)
    end = end.to(tl.int32)
    span = tl.cdiv(end - tl.min(first), splits * TOKENS) * TOKENS
    start = tl.min(first) + tl.program_id(2) % splits * span
    stop = tl.minimum(start + span, end)

    peak = tl.full((QUERIES,), NOTHING / 2, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, BLOCK), tl.float32)
    while start < stop:
        seen = start + tl.arange(0, TOKENS)
        page = tl.load(pages_ptr + seen, mask=seen < stop, other=0)
        place = page.to(tl.int64)[:, None] * (KEY_HEADS * SIZE) + column
        inside = (seen < stop)[:, None] & (column < SIZE)
        keys = tl.load(keys_ptr + place, mask=inside, other=0.0)
        values = tl.load(values_ptr + place, mask=inside, other=0.0)
        # Queries loaded before the loop would stay in every warp's registers, and cause spills.
        query = tl.load(
            query_ptr + head[:, None] * SIZE + column,
            mask=is_real[:, None] & (column < SIZE),
            other=0.0,
        )

        scores = scaled(tl.dot(query, tl.trans(keys)), scale, softcap, CAPPED)
        visible = (seen < stop)[None, :] & (seen[None, :] >= first[:, None])
        scores = tl.where(visible, scores, NOTHING)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        kept = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        mass = mass * kept + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * kept[:, None])
        peak = new_peak
        start += TOKENS

    mass = tl.maximum(mass, 1e-30)
    slot = head * tl.num_programs(2) + tl.program_id(2)
    tl.store(
        means_ptr + slot[:, None] * SIZE + column,
        total / mass[:, None],
        mask=is_real[:, None] & (column < SIZE),
    )
    tl.store(masses_ptr + slot, peak + tl.log2(mass), mask=is_real)
