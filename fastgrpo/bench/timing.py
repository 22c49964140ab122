"""Runs the benchmark's timed parts within the time limit. If one part fails, the others still run."""

import argparse
import gc
import itertools
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig

from fastgrpo.bench import comparison, decoding, kernel_trials, results, work
from fastgrpo.bench.contenders import fast_model
from fastgrpo.bench.shapes import SHAPES, config_of
from fastgrpo.bench.sweep import Sweep
from fastgrpo.kernels.cards import Rates
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import choose_dtype, default_device
from fastgrpo.util.text import printable

_WITH_PEERS = ("update", "rollout", "step")
DEFAULT_PARTS = ("kernels", "decode", *_WITH_PEERS)
PARTS = (*DEFAULT_PARTS, *comparison.PARTS)
_STEPS = 3


def measure(
    options: argparse.Namespace, record: dict[str, Any], save: Callable[[], object]
) -> None:
    """`options` are the flags of `fastgrpo bench`. Results go into `record` at once, so Ctrl-C loses none.

    `save` is called after each training run, since those take long.
    """
    device, model = default_device(), options.model
    deadline = time.monotonic() + 60 * options.minutes if options.minutes else None
    config = config_of(model) if model in SHAPES else AutoConfig.from_pretrained(model)
    dtype = choose_dtype(None, device, config)
    failures: list[str] = []
    out_of_time: list[str] = []

    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        if set(options.parts) & {"decode", *_WITH_PEERS}:
            task = work.prepare(
                Path(folder), model, options.data, options.prompt_tokens, options.completion_tokens
            )
        record |= {"model": f"Random weights in {model}'s shape" if model in SHAPES else model}
        record |= {"failures": failures, "out_of_time": out_of_time}
        if (
            "kernels" in options.parts or device.type == "cuda"
        ):  # On a GPU, always check the kernels first.
            print("Checking and timing the kernels", file=sys.stderr, flush=True)
            with _recording_failure("kernels", failures):
                record["kernels"] = kernel_trials.measure(config, device, dtype)
        if "decode" in options.parts:
            with _recording_failure("decode step", failures):
                rates = decoding.measured_rates(device, dtype)
                record |= {"rates": rates._asdict(), "decode": []}
                for bits in options.bits:
                    with _recording_failure(f"decode step in {bits} bits", failures):
                        record["decode"].extend(
                            _decode_steps(task, rates, bits, options, deadline, out_of_time)
                        )
        if parts := [part for part in _WITH_PEERS if part in options.parts]:
            sweep = Sweep(
                task, options.steps or _STEPS, deadline, failures=failures, out_of_time=out_of_time
            )
            # Large batches are usually fastest on a GPU, and small ones on a CPU.
            sizes = options.micro_batches or [
                2**power for power in range(8 if device.type == "cuda" else 4)
            ]
            micro_batches = sorted(sizes, reverse=device.type == "cuda")
            try:
                sweep.run(
                    parts,
                    options.peers,
                    micro_batches,
                    list(itertools.product(options.rows, options.bits)),
                )
            finally:
                record |= results.timed(task, sweep.trials)
        for part in [part for part in comparison.PARTS if part in options.parts]:
            for run in comparison.Comparison(
                options, Path(folder), deadline, failures, out_of_time
            ).runs(part):
                record.setdefault(part, []).append(run)
                save()


def _decode_steps(
    task: work.Work,
    rates: Rates,
    bits: int,
    options: argparse.Namespace,
    deadline: float | None,
    out_of_time: list[str],
) -> Iterator[dict[str, Any]]:
    """Times decoding halfway through a completion. A failed self-check raises, so that no fallback is timed."""
    policy, lengths = None, (len(task.prompt_ids), max(2, task.new_tokens // 2))
    for rows in options.rows:
        if deadline is not None and time.monotonic() > deadline:
            name = f"fastgrpo's decode step of {rows} rows in {bits} bits"
            out_of_time.append(f"{name} was not run, because time ran out. Raise --minutes.")
            continue
        print(
            f"Timing fastgrpo's decode step of {rows} rows in {bits} bits",
            file=sys.stderr,
            flush=True,
        )
        with mock.patch.dict(os.environ, FASTGRPO_STRICT="1"):
            policy = policy or Policy.of(fast_model(task, bits)[0])
            measured = decoding.measure(policy, rates, rows, *lengths, options.steps or _STEPS)
        yield {"bits": bits, "rows": rows} | measured


@contextmanager
def _recording_failure(part: str, failures: list[str]) -> Iterator[None]:
    """Adds an error in the block to `failures`. Then frees GPU memory, which the trials' subprocesses need."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  (It is reported, and sets the exit status.)
        print(printable(traceback.format_exc()), file=sys.stderr)
        failures.append(f"fastgrpo's {part} failed with {type(error).__name__}: {error}")
    gc.collect()
    with suppress(RuntimeError):  # After a CUDA error, every later CUDA call raises too.
        torch.cuda.empty_cache()
