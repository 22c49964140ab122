"""Samples tokens in two launches, whatever the filters. `sampling_torch` documents the call.

The first launch cuts the vocabulary into chunks, and finds each chunk's highest score and
probability mass. The second has one program per row, which picks a chunk by its mass and then a
token in it. Without filters it reads one chunk.

Top-k, top-p and min-p each set a floor (a threshold) on a token's weight: its probability divided
by the likeliest token's. The second launch finds the floor two bits at a time, and skips the chunks
that lie wholly below it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgrpo.kernels.launching import launch
from fastgrpo.kernels.sampling_torch import PROBABILITY_BITS, Filters

_CHUNK = 4096
BITS_AT_ONCE = tl.constexpr(2)  # With three, registers would spill.
CANDIDATES = tl.constexpr(4)
FIRST_SHIFT = tl.constexpr(PROBABILITY_BITS - BITS_AT_ONCE.value)
# Replaces the maximum of a chunk that is all -inf, so that its mass is zero.
LOWEST = tl.constexpr(-3e38)


@triton.jit
def _scores(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    chunk: tl.tensor,
    temperature: tl.tensor,
    penalty: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    PENALISES: tl.constexpr,
) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    logits = tl.load(logits_ptr + token, mask=token < VOCABULARY, other=-float("inf"))
    scores = logits.to(tl.float32) / temperature
    if PENALISES:
        is_seen = tl.load(seen_ptr + token, mask=token < VOCABULARY, other=0) != 0
        penalised = tl.where(scores < 0.0, scores * penalty, scores / penalty)
        scores = tl.where(is_seen, penalised, scores)
    return scores


@triton.jit
def _summarise(scores: tl.tensor, peak_ptr: tl.tensor, CHUNKS: tl.constexpr) -> None:
    peak = tl.maximum(tl.max(scores), LOWEST)
    tl.store(peak_ptr, peak)
    tl.store(peak_ptr + CHUNKS, tl.sum(tl.exp(scores - peak)))


@triton.jit
def chunks_kernel(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    row_stride: tl.tensor,
    temperature: tl.tensor,
    penalty: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PENALISES: tl.constexpr,
) -> None:
    """Write [rows, 4, chunks]: each chunk's maximum and mass, before and after the penalty."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    logits_ptr = logits_ptr + row * row_stride
    seen_ptr = seen_ptr + row * VOCABULARY
    summary_ptr += row * 4 * CHUNKS + chunk
    scores = _scores(logits_ptr, seen_ptr, chunk, temperature, penalty, VOCABULARY, CHUNK, False)
    _summarise(scores, summary_ptr, CHUNKS)
    if PENALISES:
        scores = _scores(logits_ptr, seen_ptr, chunk, temperature, penalty, VOCABULARY, CHUNK, True)
        _summarise(scores, summary_ptr + 2 * CHUNKS, CHUNKS)


@triton.jit
def _highest_floor(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    temperature: tl.tensor,
    penalty: tl.tensor,
    peak: tl.tensor,
    known: tl.tensor,
    wanted: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PENALISES: tl.constexpr,
    COUNTS: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps a mass of `wanted` (top-p), or with COUNTS that many tokens.

    The result is at least `known`, the floor that the earlier filters set.
    """
    bits = tl.zeros((), tl.int32)
    shift = tl.full((), FIRST_SHIFT, tl.int32)
    while shift >= 0:
        candidates = bits + (tl.arange(0, CANDIDATES) << shift)
        floors = candidates.to(tl.float32, bitcast=True)[:, None]
        above = tl.zeros((CANDIDATES, CHUNK), tl.float32)
        for chunk in range(CHUNKS):
            heaviest = tl.exp(tl.load(peaks_ptr + chunk) - peak)
            if heaviest >= tl.maximum(bits.to(tl.float32, bitcast=True), known):
                scores = _scores(
                    logits_ptr, seen_ptr, chunk, temperature, penalty, VOCABULARY, CHUNK, PENALISES
                )
                weights = tl.exp(scores - peak)[None, :]
                if COUNTS:
                    above += tl.where(weights >= floors, 1.0, 0.0)
                else:
                    above += tl.where(weights >= floors, weights, 0.0)
        bits = tl.max(tl.where(tl.sum(above, 1) >= wanted, candidates, bits))
        shift -= BITS_AT_ONCE
    return tl.maximum(bits.to(tl.float32, bitcast=True), known)


@triton.jit
def _inverse_cdf(
    weights: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which the cumulative distribution passes `uniform`, and how far into it."""
    index = tl.arange(0, SIZE)
    wide = weights.to(tl.float64)  # In fp32 a running sum would lose the rare tokens.
    cumulative = tl.cumsum(wide, 0)
    target = uniform * tl.sum(wide)
    # Rounding must not lead to an entry that has no weight.
    last = tl.max(tl.where(weights > 0.0, index, 0))
    chosen = tl.min(tl.where((weights > 0.0) & (cumulative > target), index, last))
    is_chosen = index == chosen
    how_far = 1.0 - (cumulative - target) / tl.maximum(wide, 1e-38)
    return chosen, tl.sum(tl.where(is_chosen, how_far, 0.0))


@triton.jit
def draw_kernel(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    row_stride: tl.tensor,
    temperature: tl.tensor,
    penalty: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PENALISES: tl.constexpr,
    GREEDY: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    HAS_FLOOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    logits_ptr = logits_ptr + row * row_stride
    seen_ptr = seen_ptr + row * VOCABULARY
    summary_ptr += row * 4 * CHUNKS
    peaks_ptr = summary_ptr
    if PENALISES:
        peaks_ptr += 2 * CHUNKS
    peaks = tl.load(peaks_ptr + index, mask=index < CHUNKS, other=LOWEST)
    peak = tl.max(peaks)
    masses = tl.load(peaks_ptr + CHUNKS + index, mask=index < CHUNKS, other=0.0)
    masses *= tl.exp(peaks - peak)

    floor = tl.zeros((), tl.float32)
    mass = tl.sum(masses)
    if TOP_K:
        floor = _highest_floor(
            logits_ptr,
            seen_ptr,
            peaks_ptr,
            temperature,
            penalty,
            peak,
            floor,
            top_k,
            VOCABULARY,
            CHUNK,
            CHUNKS,
            PENALISES,
            COUNTS=True,
        )
        mass = floor * top_k  # of exactly k tokens, however many tie at the floor
        for chunk in range(CHUNKS if TOP_P else 0):
            if tl.exp(tl.load(peaks_ptr + chunk) - peak) > floor:
                scores = _scores(
                    logits_ptr, seen_ptr, chunk, temperature, penalty, VOCABULARY, CHUNK, PENALISES
                )
                mass += tl.sum(tl.maximum(tl.exp(scores - peak) - floor, 0.0))
    floor = tl.maximum(floor, min_p)
    if TOP_P:
        floor = _highest_floor(
            logits_ptr,
            seen_ptr,
            peaks_ptr,
            temperature,
            penalty,
            peak,
            floor,
            top_p * mass,
            VOCABULARY,
            CHUNK,
            CHUNKS,
            PENALISES,
            COUNTS=False,
        )
    if HAS_FLOOR:
        masses = tl.zeros((BLOCK,), tl.float32)
        for chunk in range(CHUNKS):
            if tl.exp(tl.load(peaks_ptr + chunk) - peak) >= floor:
                scores = _scores(
                    logits_ptr, seen_ptr, chunk, temperature, penalty, VOCABULARY, CHUNK, PENALISES
                )
                weights = tl.exp(scores - peak)
                is_chunk = index == chunk
                kept = tl.sum(tl.where(weights >= floor, weights, 0.0))
                masses = tl.where(is_chunk, kept, masses)

    if GREEDY:
        chosen = tl.min(tl.where(peaks == peak, index, CHUNKS - 1))
        scores = _scores(
            logits_ptr, seen_ptr, chosen, temperature, penalty, VOCABULARY, CHUNK, PENALISES
        )
        place = tl.min(tl.where(scores == peak, tl.arange(0, CHUNK), CHUNK - 1))
    else:
        chosen, rest = _inverse_cdf(masses, tl.load(uniforms_ptr + row), BLOCK)
        scores = _scores(
            logits_ptr, seen_ptr, chosen, temperature, penalty, VOCABULARY, CHUNK, PENALISES
        )
        weights = tl.exp(scores - peak)
        place, rest = _inverse_cdf(tl.where(weights >= floor, weights, 0.0), rest, CHUNK)
    token = tl.minimum(chosen * CHUNK + place, VOCABULARY - 1)

    # The log-prob is that before the penalty and the filters.
    peaks = tl.load(summary_ptr + index, mask=index < CHUNKS, other=LOWEST)
    peak = tl.max(peaks)
    masses = tl.load(summary_ptr + CHUNKS + index, mask=index < CHUNKS, other=0.0)
    mass = tl.sum(masses * tl.exp(peaks - peak))
    tl.store(tokens_ptr + row, token)
    tl.store(
        logprobs_ptr + row,
        tl.load(logits_ptr + token).to(tl.float32) / temperature - peak - tl.log(mass),
    )


def sample(
    logits: Tensor, filters: Filters, uniforms: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    rows, vocabulary = logits.shape
    chunk = min(_CHUNK, triton.next_power_of_2(vocabulary))
    chunks = triton.cdiv(vocabulary, chunk)
    greedy = filters.temperature == 0
    top_k = not greedy and 0 < filters.top_k < vocabulary
    top_p = not greedy and filters.top_p < 1
    min_p = not greedy and filters.min_p > 0

    summary = logits.new_empty(rows, 4, chunks, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.long)
    logprobs = summary.new_empty(rows)
    # Without a penalty, `logits` fills in for a pointer that is never read.
    marks = logits if seen is None else seen.contiguous()
    inputs = (logits, marks, summary)
    numbers = (logits.stride(0), float(filters.temperature or 1), float(filters.repetition_penalty))
    shape = {
        "VOCABULARY": vocabulary,
        "CHUNK": chunk,
        "CHUNKS": chunks,
        "PENALISES": seen is not None,
        # A floor is some token's weight, so that weight must round alike wherever it is computed.
        "enable_fp_fusion": False,
    }
    launch(chunks_kernel, (rows, chunks), summary, *inputs, *numbers, **shape, num_warps=8)
    launch(
        draw_kernel,
        (rows,),
        tokens,
        *inputs,
        uniforms.contiguous(),
        tokens,
        logprobs,
        *numbers,
        float(filters.top_k),
        float(filters.top_p),
        float(filters.min_p),
        **shape,
        GREEDY=greedy,
        TOP_K=top_k,
        TOP_P=top_p,
        HAS_FLOOR=top_k or top_p or min_p,
        BLOCK=max(2, triton.next_power_of_2(chunks)),
        num_warps=16 if chunk == _CHUNK else 4,
    )
    return tokens, logprobs
