"""Runs the benchmark's timed parts in turn, within its time limit, and goes on past any that fails."""

import gc
import itertools
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig

from fastgrpo.bench import decoding, kernel_trials, results, work
from fastgrpo.bench.contenders import fast_model
from fastgrpo.bench.roofline import Rates
from fastgrpo.bench.shapes import SHAPES, config_of
from fastgrpo.bench.sweep import Tournament
from fastgrpo.model.precision import choose_dtype, default_device
from fastgrpo.model.runtime import Runtime
from fastgrpo.text import printable

_WITH_PEERS = ("update", "rollout", "step")
PARTS = ("kernels", "decode", *_WITH_PEERS)


@dataclass(frozen=True)
class Options:
    """The flags of `fastgrpo bench`, whose help describes them."""

    parts: Sequence[str]
    model: str
    data: str | None
    prompt_tokens: int
    completion_tokens: int | None
    rows: Sequence[int]
    bits: Sequence[int]
    peers: Sequence[str]
    micro_batches: Sequence[int]
    steps: int
    minutes: float | None


def measure(options: Options, record: dict[str, Any]) -> None:
    """Adds each result to `record` as it comes, so that the caller has them even after Ctrl-C."""
    device, model = default_device(), options.model
    deadline = time.monotonic() + 60 * options.minutes if options.minutes else None
    config = config_of(model) if model in SHAPES else AutoConfig.from_pretrained(model)
    dtype, failures = choose_dtype(None, device, config), list[str]()

    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        if set(options.parts) != {"kernels"}:
            task = work.prepare(Path(folder), model, options.data, options.prompt_tokens, options.completion_tokens)
        record |= {"model": f"Random weights in {model}'s shape" if model in SHAPES else model, "failures": failures}
        if "kernels" in options.parts or device.type == "cuda":  # On a GPU, the kernels are proved before all else.
            print("Checking and timing the kernels", file=sys.stderr, flush=True)
            with _noting_failure("kernels", failures):
                record["kernels"] = kernel_trials.measure(config, device, dtype)
        if "decode" in options.parts:
            with _noting_failure("decode step", failures):
                rates = decoding.measured_rates(device, dtype)
                record |= {"rates": rates._asdict(), "decode": []}
                for bits in options.bits:
                    with _noting_failure(f"decode step in {bits} bits", failures):
                        record["decode"].extend(_decode_steps(task, rates, bits, options, deadline))
        if parts := [part for part in _WITH_PEERS if part in options.parts]:
            contest = Tournament(task, Path(folder), options.steps, deadline, failures=failures)
            # A GPU likes large batches, and a CPU small ones.
            micro_batches = sorted(options.micro_batches, reverse=device.type == "cuda")
            try:
                contest.run(parts, options.peers, micro_batches, list(itertools.product(options.rows, options.bits)))
            finally:
                record |= results.timed(task, contest.trials)


def _decode_steps(
    task: work.Work, rates: Rates, bits: int, options: Options, deadline: float | None
) -> Iterator[dict[str, Any]]:
    """Halfway through the completions. As in a trial, a failed self-check is an error, so no fallback is timed."""
    runtime, lengths = None, (len(task.prompt_ids), max(2, task.new_tokens // 2))
    for rows in options.rows:
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError(f"the time ran out before {rows} rows. Raise --minutes.")
        print(f"Timing fastgrpo's decode step of {rows} rows in {bits} bits", file=sys.stderr, flush=True)
        with mock.patch.dict(os.environ, FASTGRPO_STRICT="1"):
            runtime = runtime or Runtime.of(fast_model(task, bits)[0])
            measured = decoding.measure(runtime, rates, rows, *lengths, options.steps)
        yield {"bits": bits, "rows": rows} | measured


@contextmanager
def _noting_failure(part: str, failures: list[str]) -> Iterator[None]:
    """Afterwards the part's memory is given back, for the trials' processes."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  (It is reported, and sets the exit status.)
        print(printable(traceback.format_exc()), file=sys.stderr)
        failures.append(f"fastgrpo's {part} failed with {type(error).__name__}: {error}")
    gc.collect()
    with suppress(RuntimeError):  # An error on the GPU outlasts the call that caused it.
        torch.cuda.empty_cache()
