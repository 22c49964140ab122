"""vLLM's compiled CPU operators, in plain torch. The CUDA wheel has none of them. They cover dense causal decoders."""

import itertools
import random

import torch


def operator(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def spans(requests, starts):
    """Each request's place in the batch, its index, and the slice of the batch's tokens that is its own."""
    bounds = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(itertools.count(), requests.tolist(), bounds)


def attend(out, query, keys, values, starts, lengths, table, scale, window=None, softcap=None):
    """The caches are [blocks, heads, tokens in a block, size]."""
    for row, length in enumerate(lengths):
        own = slice(starts[row], starts[row + 1])
        blocks = table[row, : -(-length // keys.shape[2])].long()
        k, v = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(query.shape[1] // keys.shape[1], 0)
            for cache in (keys, values)
        )
        scores = query[own].transpose(0, 1).float() @ k.float().mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        scores = scores.masked_fill((distance < 0) | (distance >= (window or length)), -torch.inf)
        out[own] = (scores.softmax(-1) @ v.float()).transpose(0, 1).reshape(out[own].shape)


def store(key, value, keys, values, slots):
    slots = slots[: len(key)].long()
    real = slots >= 0
    for cache, new in ((keys, key), (values, value)):
        blocks, places = slots[real] // cache.shape[2], slots[real] % cache.shape[2]
        cache[blocks, :, places] = new[: len(slots)][real].view(len(blocks), cache.shape[1], -1)


# Paged attention, in the releases up to 0.11.0. Only these operators read the cache, so they choose its layout.


def as_blocks(keys, values):
    blocks, heads, size, tokens = values.shape
    return keys.view(blocks, heads, tokens, size), values.view(blocks, heads, tokens, size)


@operator
def paged_attention_v1(out, query, keys, values, _heads, scale, table, lengths, *_):
    attend(
        out,
        query,
        *as_blocks(keys, values),
        range(len(lengths) + 1),
        lengths.tolist(),
        table,
        scale,
    )


def reshape_and_cache(key, value, keys, values, slots, *_):
    store(key, value, *as_blocks(keys, values), slots)


torch.ops._C_cache_ops.reshape_and_cache = reshape_and_cache


def flash_attn_varlen_func(
    out, query, keys, values, starts, key_starts, _q, _k, scale, _causal, table, _alibi
):
    """Of Intel's extension."""
    attend(
        out,
        query,
        *as_blocks(keys, values),
        starts.tolist(),
        key_starts.diff().tolist(),
        table,
        scale,
    )


# The CPU attention of later releases.


@operator
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_):
    store(key, value, keys, values, slots)


@operator
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, *rest
):
    assert causal
    assert alibi is None
    # The window is its size, or else how far it reaches to the left and to the right.
    if torch.is_tensor(rest[1]):
        window, table, softcap = rest[:3]
    else:
        window, table, softcap = rest[0] + 1, *rest[2:4]
    attend(
        out,
        query,
        keys,
        values,
        starts.tolist(),
        lengths.tolist(),
        table,
        scale,
        max(window, 0),
        softcap,
    )


for name in (
    "get_scheduler_metadata",
    "init_cpu_memory_env",
    "silu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_and_mul",
):
    setattr(
        torch.ops._C, name, lambda *_: None
    )  # The activations are only looked up, since the native ones run.


@operator
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size):
    for row, _, own in spans(torch.arange(len(starts)), starts):
        slots[own] = (
            table[row, positions[own] // block_size].long() * block_size
            + positions[own] % block_size
        )


# The bookkeeping of the CPU model runner of 0.35.


@operator
def gather_block_table_cpu(table, out, requests, block_counts, _):
    out[: len(requests)] = table[requests] * (
        torch.arange(table.shape[1]) < block_counts[requests][:, None]
    )


@operator
def compute_slot_mapping_cpu(
    table, slots, requests, starts, positions, block_size, enabled, padding
):
    slots.fill_(padding)
    if enabled:
        compute_slot_mapping_kernel_impl(
            starts[: len(requests) + 1], positions, table[requests], slots, block_size
        )


@operator
def prepare_prefill_inputs_cpu(ids, _next, requests, starts, tokens, prompt_lengths, computed):
    for _, request, own in spans(requests, starts):
        if computed[request] < prompt_lengths[request]:
            ids[own] = tokens[request, computed[request] :][: own.stop - own.start]


@operator
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, own in spans(requests, starts):
        lengths[row] = computed[request] + own.stop - own.start
        positions[own] = torch.arange(computed[request], lengths[row])


@operator
def combine_sampled_and_draft_tokens_cpu(
    ids, requests, sampled, starts, lengths, prompt_lengths, *_
):
    last = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    ids[last[decoding]] = sampled.view(-1)[requests][decoding].to(ids.dtype)
    return last


@operator
def post_update_cpu(
    requests, computed, latest, counts, sampled, sampled_counts, rejected, starts, tokens, lengths
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : sampled_counts[row]].tolist():
            tokens[request, lengths[request]] = latest[request] = token
            lengths[request] += 1
            if counts is not None:
                counts[request, token] += 1
        computed[request] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[
            row
        ]


@operator
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divides, *_):
    chosen = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := temperatures[request].item():
            cumulative = (
                (logits[row].double() / (temperature if divides else 1)).softmax(-1).cumsum(0)
            )
            uniform = random.Random(f"{seeds[request]}/{positions[row]}").random()
            chosen[row] = torch.searchsorted(cumulative, uniform * cumulative[-1], right=True)
    return chosen


@operator
def apply_logit_bias_cpu(
    logits, requests, _positions, _allowed_counts, _allowed, counts, tokens, biases, *_
):
    for row, request in enumerate(requests.tolist()):
        logits[row, tokens[request, : counts[request]].long()] += biases[request, : counts[request]]
