"""Whole steps of Qwen2.5-1.5B in 4 bits, planned and modelled for a T4 on the `meta` device."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from fastgrpo.bench import counting, roofline
from fastgrpo.bench.counter import Counter
from fastgrpo.bench.decoding import decoding
from fastgrpo.bench.work import GROUP_SIZE
from fastgrpo.engine.builtin import BuiltinEngine
from fastgrpo.engine.params import SamplingParams
from fastgrpo.kernels.cards import T4
from fastgrpo.patches.dispatch import fused_attention_on_meta, model_tensors
from fastgrpo.policy import memory
from fastgrpo.policy.packing import TokenSequence
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.scoring import Scorer

ROWS = (8, 32, 64)
STEPS = 12
PROMPT, SHORTEST, LONGEST = 256, 200, 768
_FREE_BYTES = int(14.4 * 2**30)  # beside CUDA's context


def cases(row_counts: Sequence[int] = ROWS) -> Iterator[dict[str, Any]]:
    job = partial(counting.Job, counting.QWEN, PROMPT)
    with fused_attention_on_meta():
        made = counting.hollow(job(LONGEST))
        group_seconds = roofline.modelled_seconds(counting.update(job(LONGEST)).launched, T4.rates)
        for rows in row_counts:
            halfway = counting.decode_step(job(LONGEST // 2, rows=rows), made)
            decode_seconds = LONGEST * roofline.modelled_seconds(halfway.launched, T4.rates)
            update_seconds = group_seconds * rows / GROUP_SIZE
            yield {
                "rows": rows,
                "releases": releases(made[1], rows),
                "decode_seconds": decode_seconds,
                "update_seconds": update_seconds,
                "tokens_a_second": rows * LONGEST / (decode_seconds + update_seconds),
            }


def releases(policy: Policy, rows: int) -> int:
    """How many of `STEPS` updates take the memory of an engine that holds as much as it can."""
    optimizer_state = memory.optimizer_bytes(policy.model) // 2
    free = _FREE_BYTES - Counter("meta", model_tensors(policy.model)).live_bytes - optimizer_state
    held = _engine_bytes(policy, rows, memory.usable(free, policy.device))
    room = memory.usable(free - held, policy.device)
    scorer, generator, count = Scorer(policy), random.Random(0), 0
    for _ in range(STEPS):
        lengths = [generator.randint(SHORTEST, LONGEST) for _ in range(rows)]
        sequences = [
            TokenSequence((row // GROUP_SIZE,) * PROMPT, (row,) * length, (True,) * length)
            for row, length in enumerate(lengths)
        ]
        count += scorer.beside_engine(sequences, room, held) is None
    return count


def _engine_bytes(policy: Policy, rows: int, room: int) -> int:
    """With a cache for every row at its longest, and a dense copy of every weight, as if those had won their races."""
    engine = BuiltinEngine(
        policy.model, None, policy.max_seq_length, lambda: room, policy.dtype, race=_dense_wins
    )
    with torch.no_grad(), policy.evaluating():
        runner, batch = decoding(engine, SamplingParams(), rows, PROMPT, LONGEST)
        runner.decoder(batch)
    return runner.nbytes


def _dense_wins(*_: object) -> bool:
    return True
