"""`fastgrpo bench`."""

import argparse
import gc
import importlib.util
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig

from fastgrpo.bench import counting, decoding, kernel_trials, results, tournament, work
from fastgrpo.bench.contenders import fast_model
from fastgrpo.bench.roofline import Rates
from fastgrpo.bench.shapes import SHAPES, config_of
from fastgrpo.cli.numbers import positive, whole
from fastgrpo.model.precision import choose_dtype, default_device
from fastgrpo.model.runtime import Runtime
from fastgrpo.text import printable

_PARTS = ("kernels", "decode", "update", "rollout", "step")
_MATRIX_SIZE = {"cuda": 4096, "cpu": 1024}  # enough to reach the device's peak rates
_GPU_MINUTES = 7.5


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = results.heading(counted=args.count)
    try:
        if args.count:
            record["counted"] = list(counting.cases())
            record["modelled"] = list(counting.decode_cases(args.rows, args.bits))
        else:
            _time(args, record)
    finally:  # Whatever was measured is kept, also after an error or Ctrl-C.
        if len(record) > 2:
            text = printable(results.markdown(record))
            (args.output / "results.json").write_text(json.dumps(record, indent=2) + "\n")
            (args.output / "results.md").write_text(text, encoding="utf-8")
    print(text, end="")
    return int(any(failure.startswith("fastgrpo") for failure in record.get("failures", ())))


def _time(args: argparse.Namespace, record: dict[str, Any]) -> None:
    device = default_device()
    minutes = args.minutes or (_GPU_MINUTES if device.type == "cuda" else None)
    deadline = time.monotonic() + 60 * minutes if minutes else None
    config = config_of(args.model) if args.model in SHAPES else AutoConfig.from_pretrained(args.model)
    dtype, failures = choose_dtype(None, device, config), list[str]()
    parts = [part for part in ("update", "rollout", "step") if part in args.parts]

    with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
        if parts or "decode" in args.parts:
            task = work.prepare(Path(folder), args.model, args.data, args.prompt_tokens, args.completion_tokens)
        record["model"] = f"Random weights in {args.model}'s shape" if args.model in SHAPES else args.model
        record["failures"] = failures
        if "kernels" in args.parts or device.type == "cuda":  # On a GPU, the kernels are proved before all else.
            print("Checking and timing the kernels", file=sys.stderr, flush=True)
            with _noting_failure("kernels", failures):
                record["kernels"] = kernel_trials.measure(config, device, dtype)
        if "decode" in args.parts:
            with _noting_failure("decode step", failures):
                rates = decoding.measured_rates(device, dtype, _MATRIX_SIZE[device.type])
                record |= {"rates": rates._asdict(), "decode": []}
                for bits in args.bits:
                    with _noting_failure(f"decode step in {bits} bits", failures):
                        record["decode"] += _decode_steps(task, rates, bits, args, deadline)
        if parts:
            contest = tournament.Tournament(task, Path(folder), args.steps, deadline, failures=failures)
            # A GPU likes large batches, and a CPU small ones.
            micro_batches = sorted(args.micro_batches, reverse=device.type == "cuda")
            try:
                contest.run(parts, args.peers, micro_batches, list(itertools.product(args.rows, args.bits)))
            finally:
                record |= results.timed(task, contest.trials)


def _decode_steps(
    task: work.Work, rates: Rates, bits: int, args: argparse.Namespace, deadline: float | None
) -> Iterator[dict[str, Any]]:
    """Halfway through the completions. As in a trial, a failed self-check is an error, so no fallback is timed."""
    runtime = None
    for rows in args.rows:
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError(f"{rows} rows were not run, for want of time")
        print(f"Timing fastgrpo's decode step of {rows} rows in {bits} bits", file=sys.stderr, flush=True)
        with mock.patch.dict(os.environ, FASTGRPO_STRICT="1"):
            runtime = runtime or Runtime.of(fast_model(task, bits)[0])
            lengths = (len(task.prompt_ids), max(2, task.new_tokens // 2))
            measured = decoding.measure(runtime, rates, rows, *lengths, args.steps)
        yield {"bits": bits, "rows": rows} | measured


@contextmanager
def _noting_failure(part: str, failures: list[str]) -> Iterator[None]:
    """The benchmark goes on past a part that fails, and the trials' processes get that part's memory."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  (It is reported, and sets the exit status.)
        failures.append(f"fastgrpo's {part} failed with {type(error).__name__}: {error}")
    gc.collect()
    with suppress(RuntimeError):  # An error on the GPU outlasts the call that caused it.
        torch.cuda.empty_cache()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    on_gpu, sizes = default_device().type == "cuda", [2**power for power in range(8)]
    peers = [peer for peer in tournament.PEERS if not tournament.missing_package(peer)]
    parser = argparse.ArgumentParser(
        prog="fastgrpo bench", description="Time fastgrpo beside each peer at its best setting. Needs no download."
    )
    add = parser.add_argument
    add("--count", action="store_true", help="count FLOPs, launches and bytes on the meta device, and time nothing")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    add(
        "--model",
        default="Qwen2.5-1.5B" if on_gpu else "SmolLM2-135M",
        help=f"a Hub name, a folder, or for random weights one of {', '.join(SHAPES)} (default: %(default)s)",
    )
    add("--data", help="prompts with worked answers, such as GSM8K (default: random tokens)")
    add("--prompt-tokens", type=whole, default=work.PROMPT_TOKENS, help="default: %(default)s")
    add("--completion-tokens", type=whole, help="default: 60 to 200 in the update, and 200 where they are sampled")
    add(
        "--peers",
        nargs="*",
        choices=tournament.PEERS,
        default=peers if on_gpu else [peer for peer in peers if peer in ("transformers", "trl")],
        help="default: all that run here",
    )
    add(
        "--rows",
        nargs="+",
        type=int,
        choices=[*sizes[3:], 256],
        help="the completions in a step, in groups of 8 (default: 8, and with --count 8 32 128)",
    )
    add(
        "--bits",
        nargs="+",
        type=int,
        choices=(16, 4),
        help="4 for NF4 weights, and 16 for unquantised ones (default: 16, and with --count both)",
    )
    add(
        "--micro-batches",
        nargs="+",
        type=int,
        choices=sizes,
        default=sizes if on_gpu else sizes[:4],
        help="the sizes that the peers may take, as far as a step has that many rows",
    )
    add("--steps", type=whole, default=3, help="timed steps, after one to warm up (default: 3)")
    add("--minutes", type=positive, help=f"start no trial after this, and end any (default: {_GPU_MINUTES} on a GPU)")
    add(
        "--output",
        type=Path,
        default=Path("bench-results"),
        help="for results.json and results.md (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    has_4bit = importlib.util.find_spec("bitsandbytes") is not None
    args.rows = args.rows or (counting.DECODE_ROWS if args.count else [work.GROUP_SIZE])
    args.bits = args.bits or ([4, 16] if args.count and has_4bit else [16])
    if 4 in args.bits and not has_4bit:
        parser.error("--bits 4 needs bitsandbytes. Run `pip install bitsandbytes`, or pass --bits 16.")
    for peer in args.peers:
        if package := tournament.missing_package(peer):
            parser.error(f"the peer {peer} needs {package}. Run `pip install {package}`, or leave it out of --peers.")
    return args
