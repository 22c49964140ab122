"""`fastgrpo bench`: runs the benchmark, and writes its results as JSON and Markdown."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastgrpo.bench import counting, results, sweep, timing, work
from fastgrpo.bench.shapes import SHAPES
from fastgrpo.cli.numbers import positive_float, positive_int
from fastgrpo.model.precision import default_device
from fastgrpo.text import printable

_GPU_MINUTES = 7.5


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {}
    try:
        if args.count:
            print("Counting on the meta device, which takes a few minutes", file=sys.stderr, flush=True)
            record["counted"] = list(counting.cases())
            record["modelled"] = list(counting.decode_cases(args.rows, args.bits))
        else:
            timing.measure(args, record)
    finally:
        if record:  # Save what was measured, even after an error or Ctrl-C.
            _write_results(results.heading(counted=args.count) | record, args.output)
    return int(any(failure.startswith("fastgrpo") for failure in record.get("failures", ())))


def _write_results(record: dict[str, Any], folder: Path) -> None:
    text = printable(results.markdown(record))
    (folder / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    (folder / "results.md").write_text(text, encoding="utf-8")
    print(text, end="")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    on_gpu, sizes = default_device().type == "cuda", [2**power for power in range(8)]
    peers = [peer for peer in sweep.PEERS if not sweep.missing_package(peer)]
    parser = argparse.ArgumentParser(
        prog="fastgrpo bench", description="Time fastgrpo and other libraries, each at its best. Needs no download."
    )
    add = parser.add_argument
    add_ints = partial(add, nargs="+", type=int)
    add("--count", action="store_true", help="only count FLOPs, kernel launches and bytes, on torch's meta device")
    add("--parts", nargs="+", choices=timing.PARTS, default=timing.PARTS, help="what to time (default: all)")
    add(
        "--model",
        default="Qwen2.5-1.5B" if on_gpu else "SmolLM2-135M",
        help=f"a Hub name, a folder, or for random weights one of {', '.join(SHAPES)} (default: %(default)s)",
    )
    add("--data", help="prompts with worked answers, such as GSM8K (default: random tokens)")
    add("--prompt-tokens", type=positive_int, default=work.PROMPT_TOKENS, help="default: %(default)s")
    add("--completion-tokens", type=positive_int, help="default: 60 to 200 for the update, and 200 when sampling")
    add(
        "--peers",
        nargs="*",
        choices=sweep.PEERS,
        default=peers if on_gpu else [peer for peer in peers if peer in ("transformers", "trl")],
        help="the libraries to compare with (default: all that run here)",
    )
    add_ints(
        "--rows",
        choices=[*sizes[3:], 256],
        help="completions per step, 8 per prompt (default: 8; with --count, 8 32 128)",
    )
    add_ints("--bits", choices=(16, 4), help="4 for NF4 weights, 16 for unquantised (default: 16; with --count, both)")
    add_ints(
        "--micro-batches",
        choices=sizes,
        default=sizes if on_gpu else sizes[:4],
        help="the micro-batch sizes to try for the other libraries, up to --rows",
    )
    add("--steps", type=positive_int, default=3, help="timed steps, after one to warm up (default: 3)")
    add(
        "--minutes",
        type=positive_float,
        default=_GPU_MINUTES if on_gpu else None,
        help=f"a time limit, which also stops a running trial (default: {_GPU_MINUTES} on a GPU)",
    )
    add("--output", type=Path, default="bench-results", help="for results.json and results.md (default: %(default)s)")
    args = parser.parse_args(argv)
    has_4bit = importlib.util.find_spec("bitsandbytes") is not None
    args.rows = args.rows or (counting.DECODE_ROWS if args.count else [work.GROUP_SIZE])
    args.bits = args.bits or ([4, 16] if args.count and has_4bit else [16])
    if 4 in args.bits and not has_4bit:
        parser.error("--bits 4 needs bitsandbytes. Run `pip install bitsandbytes`, or pass --bits 16.")
    for peer in args.peers:
        if package := sweep.missing_package(peer):
            parser.error(f"the peer {peer} needs {package}. Run `pip install {package}`, or leave it out of --peers.")
    return args
