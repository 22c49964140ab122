"""Whole steps of Qwen2.5-1.5B in 4 bits, planned and modelled for a T4 on the `meta` device."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks import counting
from benchmarks.cards import modelled_seconds
from benchmarks.meta_gpu import meta_gpu
from fastgrpo.bench.counter import Counter
from fastgrpo.bench.decoding import decoding
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.engine.params import SamplingParams
from fastgrpo.kernels.cards import T4
from fastgrpo.patches.dispatch import model_tensors
from fastgrpo.policy import memory
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer

ROWS = (8, 32, 64)
STEPS = 12
PROMPT = 256
SHORTEST = 200
LONGEST = 768
_FREE_BYTES = int(14.4 * 2**30)  # beside CUDA's context


def cases(row_counts: Sequence[int] = ROWS) -> Iterator[dict[str, Any]]:
    job = counting.Job(counting.QWEN, PROMPT, LONGEST)
    with meta_gpu():
        made = counting.hollow(job)
        group_seconds = modelled_seconds(counting.update(job).launched, T4.rates)
        for rows in row_counts:
            halfway = counting.decode_step(replace(job, completion=LONGEST // 2, rows=rows), made)
            decode_seconds = LONGEST * modelled_seconds(halfway.launched, T4.rates)
            update_seconds = group_seconds * rows / GROUP_SIZE
            yield {
                "rows": rows,
                "releases": releases(made.policy, rows),
                "decode_seconds": decode_seconds,
                "update_seconds": update_seconds,
                "tokens_a_second": rows * LONGEST / (decode_seconds + update_seconds),
            }


def releases(policy: Policy, rows: int) -> int:
    """How many of `STEPS` updates need the memory of an engine that holds as much as it can."""
    weights = Counter("meta", model_tensors(policy.model)).live_bytes
    optimizer_state = memory.optimizer_bytes(policy.model) // 2
    free = _FREE_BYTES - weights - optimizer_state
    held = _engine_bytes(policy, rows, memory.usable(free, policy.device))
    room = memory.usable(free - held, policy.device)

    scorer = Scorer(policy)
    generator = random.Random(0)
    count = 0
    for _ in range(STEPS):
        sequences = [_sequence(row, generator.randint(SHORTEST, LONGEST)) for row in range(rows)]
        if scorer.beside_engine(sequences, room, held) is None:
            count += 1
    return count


def _sequence(row: int, length: int) -> TokenSequence:
    """It shares its prompt with the rest of its group, and its completion with no other row."""
    return TokenSequence((row // GROUP_SIZE,) * PROMPT, (row,) * length, (True,) * length)


def _engine_bytes(policy: Policy, rows: int, room: int) -> int:
    """With a cache for every row at its longest, and a dense copy of every weight."""
    engine = BuiltinEngine(
        policy.model, None, policy.max_seq_length, lambda: room, policy.dtype, race=_dense_wins
    )
    with torch.no_grad(), policy.evaluating():
        runner, batch = decoding(engine, SamplingParams(), rows, PROMPT, LONGEST)
        runner.decoder(batch)
    return runner.nbytes


def _dense_wins(*_: object) -> bool:
    return True
