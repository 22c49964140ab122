"""One decode step of the built-in engine by itself: set up for counting, or timed beside this device's roofline."""

from typing import Any

import torch

from fastgrpo.bench import roofline
from fastgrpo.bench.meter import median_seconds
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.model.engines import best_engine
from fastgrpo.model.runtime import Runtime
from fastgrpo.rollout.builtin import BuiltinEngine
from fastgrpo.rollout.decoder import Decoder
from fastgrpo.rollout.params import SamplingParams
from fastgrpo.rollout.rows import Row
from fastgrpo.rollout.scheduler import TOKENS_PER_STEP, Layout, RunningRow
from fastgrpo.rollout.types import Request

MATRIX_SIZE = {"cuda": 4096, "cpu": 1024}  # enough to reach the device's peak rates


def decoding(
    engine: BuiltinEngine, params: SamplingParams, rows: int, prompt_length: int, own_length: int
) -> tuple[Decoder, list[RunningRow]]:
    """Groups of rows that are a few tokens short of `own_length`, and a decoder whose cache is just that long."""
    (prompt,), layout = engine.prefill([(0,) * prompt_length]), Layout(groups_in(rows), prompt_length, rows, own_length)
    decoder = engine.decoder(layout, params, prompt, engine.cache_bytes())
    for tensor in decoder.cache.tensors:
        tensor.zero_()
    for start in layout.prompt_starts:
        decoder.cache.load(start, prompt.states)
    row = Row(Request(0, (0,) * prompt_length, params, seed=""), own_length, engine.tokenizer, set())
    row.token_ids = [0] * max(1, own_length - TOKENS_PER_STEP)
    slots = enumerate(layout.slot_starts)
    return decoder, [RunningRow(row, layout.prompt_starts[index // GROUP_SIZE], slot) for index, slot in slots]


def groups_in(rows: int) -> int:
    return -(-rows // GROUP_SIZE)


def measure(
    runtime: Runtime, rates: roofline.Rates, rows: int, prompt_length: int, own_length: int, repeats: int
) -> dict[str, Any]:
    """The time includes copying the tokens to the host, which happens once in every few."""
    engine = best_engine(runtime)
    if not isinstance(engine, BuiltinEngine):
        raise ValueError("the built-in engine cannot decode this model")
    with torch.no_grad(), runtime.evaluating(), runtime.autocast(keep_casts=True), engine:
        decoder, running = decoding(engine, SamplingParams(), rows, prompt_length, own_length)
        tokens = len(decoder.run(running)[0])  # It compiles the kernels and captures the graph.
        seconds = median_seconds(lambda: decoder.run(running), repeats) / tokens
    least = roofline.least(runtime.model, runtime.dtype, rows, groups_in(rows), prompt_length, own_length)
    return {
        "context": prompt_length + own_length,
        "graphs": engine.graphs is not None,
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
