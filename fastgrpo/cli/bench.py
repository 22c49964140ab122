"""`fastgrpo bench`."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from fastgrpo.bench import counting, kernel_trials, results, tournament, work
from fastgrpo.bench.shapes import SHAPES, config_of
from fastgrpo.cli.numbers import positive, whole
from fastgrpo.model.precision import choose_dtype, default_device
from fastgrpo.text import printable

_PARTS = ("kernels", "update", "rollout", "step")
_GPU_MINUTES = 7.5


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = results.heading(counted=args.count)
    record |= {"counted": list(counting.cases())} if args.count else _timed(args)
    text = printable(results.markdown(record))
    (args.output / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    (args.output / "results.md").write_text(text, encoding="utf-8")
    print(text, end="")
    return int(any(failure.startswith("fastgrpo") for failure in record.get("failures", ())))


def _timed(args: argparse.Namespace) -> dict[str, Any]:
    device = default_device()
    minutes = args.minutes or (_GPU_MINUTES if device.type == "cuda" else None)
    deadline = time.monotonic() + 60 * minutes if minutes else None
    record: dict[str, Any] = {
        "model": f"Random weights in {args.model}'s shape" if args.model in SHAPES else args.model
    }

    if "kernels" in args.parts or device.type == "cuda":  # On a GPU, nothing is timed before the kernels are proved.
        print("Checking and timing the kernels", file=sys.stderr, flush=True)
        config = config_of(args.model) if args.model in SHAPES else AutoConfig.from_pretrained(args.model)
        record["kernels"] = kernel_trials.measure(config, device, choose_dtype(None, device, config))
    if parts := [part for part in _PARTS[1:] if part in args.parts]:
        with tempfile.TemporaryDirectory(prefix="fastgrpo-bench-") as folder:
            task = work.prepare(Path(folder), args.model, args.data, args.prompt_tokens, args.completion_tokens)
            torch.cuda.empty_cache()
            contest = tournament.Tournament(task, Path(folder), args.steps, deadline)
            # A GPU likes large batches, and a CPU small ones.
            contest.run(parts, args.peers, sorted(args.micro_batches, reverse=device.type == "cuda"))
        record |= results.timed(task, contest.trials) | {"failures": contest.failures}
    return record


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    on_gpu, sizes = default_device().type == "cuda", [1, 2, 4, 8]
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
    add("--micro-batches", nargs="+", type=int, choices=sizes, default=sizes, help="the sizes that the peers may take")
    add("--steps", type=whole, default=3, help="timed steps, after one to warm up (default: 3)")
    add("--minutes", type=positive, help=f"start no trial after this, and end any (default: {_GPU_MINUTES} on a GPU)")
    add(
        "--output",
        type=Path,
        default=Path("bench-results"),
        help="for results.json and results.md (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    for peer in args.peers:
        if package := tournament.missing_package(peer):
            parser.error(f"the peer {peer} needs {package}. Run `pip install {package}`, or leave it out of --peers.")
    return args
