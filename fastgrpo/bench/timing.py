"""Runs the benchmark's parts within the time limit. If one part fails, the others still run."""

import argparse
import gc
import itertools
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import PretrainedConfig

from fastgrpo.bench import decoding, kernel_trials, results
from fastgrpo.bench.contenders import fast_model
from fastgrpo.bench.shapes import SHAPES, load_config
from fastgrpo.bench.sweep import Sweep
from fastgrpo.bench.work import Work, prepare
from fastgrpo.kernels.cards import Rates
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import choose_dtype, default_device
from fastgrpo.util.text import printable

_WITH_PEERS = ("update", "rollout", "step")
PARTS = ("kernels", "decode", *_WITH_PEERS)
MICRO_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_CPU_MICRO_BATCHES = (1, 2, 4, 8)


def measure(options: argparse.Namespace, record: dict[str, Any]) -> None:
    """`options` are the flags of `fastgrpo bench`.

    Each result goes into `record` at once, so Ctrl-C loses none.
    """
    device = default_device()
    deadline = deadline_after(options.minutes)
    config = load_config(options.model)
    parts_with_peers = [part for part in _WITH_PEERS if part in options.parts]

    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        if "decode" in options.parts or parts_with_peers:
            work = prepare(
                Path(folder),
                options.model,
                options.data,
                prompt_tokens=options.prompt_tokens,
                completion_tokens=options.completion_tokens,
            )
        start_record(record, options.model)
        # On a GPU, the kernels are always checked first.
        if "kernels" in options.parts or device.type == "cuda":
            time_kernels(config, record)
        if "decode" in options.parts:
            with _recording_failure("decode step", record):
                rates = decoding.measured_rates(device, choose_dtype(None, device, config))
                record |= {"rates": rates._asdict(), "decode": []}
                for bits in options.bits:
                    with _recording_failure(f"decode step in {bits} bits", record):
                        _time_decoding(work, rates, bits, options, deadline, record)
        if parts_with_peers:
            _time_with_peers(work, parts_with_peers, options, deadline, record)


def deadline_after(minutes: float | None) -> float | None:
    """A time on `time.monotonic`, or None for no limit."""
    if minutes is None:
        return None
    return time.monotonic() + 60 * minutes


def start_record(record: dict[str, Any], model: str) -> None:
    name = f"Random weights in {model}'s shape" if model in SHAPES else model
    record.update(model=name, failures=[], out_of_time=[])


def time_kernels(config: PretrainedConfig, record: dict[str, Any]) -> None:
    device = default_device()
    dtype = choose_dtype(None, device, config)
    print("Checking and timing the kernels", file=sys.stderr, flush=True)
    with _recording_failure("kernels", record):
        record["kernels"] = kernel_trials.measure(config, device, dtype)


def _time_decoding(
    work: Work,
    rates: Rates,
    bits: int,
    options: argparse.Namespace,
    deadline: float | None,
    record: dict[str, Any],
) -> None:
    """Times decoding halfway through a completion."""
    policy = None
    for rows in options.rows:
        name = f"fastgrpo's decode step of {rows} rows in {bits} bits"
        if deadline is not None and time.monotonic() > deadline:
            note = f"{name} was not run, because time ran out. Raise --minutes."
            record["out_of_time"].append(note)
            continue
        print(f"Timing {name}", file=sys.stderr, flush=True)
        # A failed self-check raises, so that no fallback is timed.
        with mock.patch.dict(os.environ, FASTGRPO_STRICT="1"):
            if policy is None:
                model, _ = fast_model(work, bits)
                policy = Policy.of(model)
            measured = decoding.measure(
                policy,
                rates,
                rows=rows,
                prompt_length=len(work.prompt_ids),
                own_length=max(2, work.new_tokens // 2),
                repeats=options.steps,
            )
        record["decode"].append({"bits": bits, "rows": rows} | measured)


def _time_with_peers(
    work: Work,
    parts: list[str],
    options: argparse.Namespace,
    deadline: float | None,
    record: dict[str, Any],
) -> None:
    # Large micro-batches are usually fastest on a GPU, and small ones on a CPU.
    if default_device().type == "cuda":
        micro_batches = sorted(options.micro_batches or MICRO_BATCHES, reverse=True)
    else:
        micro_batches = sorted(options.micro_batches or _CPU_MICRO_BATCHES)
    sizes = list(itertools.product(options.rows, options.bits))
    sweep = Sweep(
        work,
        options.steps,
        deadline,
        failures=record["failures"],
        out_of_time=record["out_of_time"],
    )
    try:
        sweep.run(parts, options.peers, micro_batches, sizes)
    finally:
        record |= results.timed(work, sweep.trials)


@contextmanager
def _recording_failure(part: str, record: dict[str, Any]) -> Iterator[None]:
    """Records an error in the block. Then frees GPU memory, which the trials' processes need."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  (It is reported, and sets the exit status.)
        print(printable(traceback.format_exc()), file=sys.stderr)
        record["failures"].append(f"fastgrpo's {part} failed with {type(error).__name__}: {error}")
    gc.collect()
    with suppress(RuntimeError):  # After a CUDA error, every later CUDA call raises too.
        torch.cuda.empty_cache()
