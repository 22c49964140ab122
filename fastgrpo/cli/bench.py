"""`fastgrpo bench`."""

import argparse
import dataclasses
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastgrpo.bench import counting, results, sweep, timing, work
from fastgrpo.bench.shapes import SHAPES
from fastgrpo.cli.numbers import positive, whole
from fastgrpo.model.precision import default_device
from fastgrpo.text import printable

_GPU_MINUTES = 7.5


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    found: dict[str, Any] = {}
    try:
        if args.count:
            print("Counting on the meta device, which takes a few minutes", file=sys.stderr, flush=True)
            found["counted"] = list(counting.cases())
            found["modelled"] = list(counting.decode_cases(args.rows, args.bits))
        else:
            names = (field.name for field in dataclasses.fields(timing.Options))
            timing.measure(timing.Options(**{name: getattr(args, name) for name in names}), found)
    finally:
        if found:  # What was measured is kept, also after an error or Ctrl-C.
            _publish(results.heading(counted=args.count) | found, args.output)
    return int(any(failure.startswith("fastgrpo") for failure in found.get("failures", ())))


def _publish(record: dict[str, Any], folder: Path) -> None:
    text = printable(results.markdown(record))
    (folder / "results.json").write_text(json.dumps(record, indent=2) + "\n")
    (folder / "results.md").write_text(text, encoding="utf-8")
    print(text, end="")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    on_gpu, sizes = default_device().type == "cuda", [2**power for power in range(8)]
    peers = [peer for peer in sweep.PEERS if not sweep.missing_package(peer)]
    parser = argparse.ArgumentParser(
        prog="fastgrpo bench", description="Time fastgrpo beside each peer at its best setting. Needs no download."
    )
    add = parser.add_argument
    add("--count", action="store_true", help="count FLOPs, launches and bytes on the meta device, and time nothing")
    add("--parts", nargs="+", choices=timing.PARTS, default=timing.PARTS, help="default: all")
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
        choices=sweep.PEERS,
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
    add(
        "--minutes",
        type=positive,
        default=_GPU_MINUTES if on_gpu else None,
        help=f"start no trial after this, and end any (default: {_GPU_MINUTES} on a GPU)",
    )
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
        if package := sweep.missing_package(peer):
            parser.error(f"the peer {peer} needs {package}. Run `pip install {package}`, or leave it out of --peers.")
    return args
