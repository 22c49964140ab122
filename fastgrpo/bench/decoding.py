"""One decode step of the built-in engine by itself: set up for counting, or timed beside this device's roofline."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastgrpo.bench import roofline
from fastgrpo.bench.meter import median_seconds
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.model.runtime import Runtime
from fastgrpo.rollout.builtin import BuiltinEngine
from fastgrpo.rollout.cache import KVCache, Layout
from fastgrpo.rollout.decoder import STEPS_BETWEEN_LOOKS, Decoder, Seat
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Row

MATRIX_SIZE = {"cuda": 4096, "cpu": 1024}  # enough to reach the device's peak rates


@contextmanager
def decoding(
    engine: BuiltinEngine, params: SamplingParams, rows: int, prompt_length: int, own_length: int
) -> Iterator[tuple[Decoder, list[Seat]]]:
    """Groups of rows whose completions are a few steps short of `own_length`, and a cache that is just that long."""
    (prompt,), room = engine.prefill([(0,) * prompt_length]), engine.cache_bytes()
    cache = KVCache(prompt.states, Layout(groups_in(rows), prompt_length, rows, own_length, STEPS_BETWEEN_LOOKS))
    for tensor in cache.tensors:
        tensor.zero_()
    starts = [cache.load(prompt.states) for _ in range(groups_in(rows))]
    written = [0] * max(1, own_length - STEPS_BETWEEN_LOOKS)
    row = Row((0,) * prompt_length, own_length, random.Random(0), set(), written)
    seats = [Seat(row, starts[index // GROUP_SIZE], start) for index, start in enumerate(cache.free_slots)]
    with engine.decoder(cache, params, prompt.options, len(prompt.logits), room) as decoder:
        yield decoder, seats


def groups_in(rows: int) -> int:
    return -(-rows // GROUP_SIZE)


def measure(
    runtime: Runtime, rates: roofline.Rates, rows: int, prompt_length: int, own_length: int, repeats: int
) -> dict[str, Any]:
    """The time includes the host's look at the tokens, once in every few steps."""
    engine = runtime.engine
    if not isinstance(engine, BuiltinEngine):
        raise ValueError("the built-in engine cannot decode this model")
    with (
        torch.no_grad(),
        runtime.evaluating(),
        runtime.autocast(keep_casts=True),
        decoding(engine, SamplingParams(), rows, prompt_length, own_length) as (decoder, seats),
    ):
        steps = len(decoder.run(seats)[0])  # It compiles the kernels and records the graph.
        seconds = median_seconds(lambda: decoder.run(seats), repeats) / steps
    least = roofline.least(runtime.model, runtime.dtype, rows, groups_in(rows), prompt_length, own_length)
    return {
        "context": prompt_length + own_length,
        "graphs": engine.recorder is not None,
        "seconds": seconds,
        "roofline_seconds": least.seconds(rates),
    }


def measured_rates(device: torch.device, dtype: torch.dtype) -> roofline.Rates:
    """What this device reaches on a large copy, and on a large matrix product."""
    size = MATRIX_SIZE[device.type]
    source = torch.ones(16, size, size, dtype=dtype, device=device)
    target, matrix = source.clone(), torch.randn(size, size, dtype=dtype, device=device)
    matrix @ matrix  # The first call loads cuBLAS.
    flops = 2 * size**3 / median_seconds(lambda: matrix @ matrix, 5)
    return roofline.Rates(2 * source.nbytes / median_seconds(lambda: target.copy_(source), 5), flops, flops)
