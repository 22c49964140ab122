"""`fastgrpo bench`: times this machine, and writes the results as JSON and Markdown."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastgrpo.bench import results, sweep, tables, timing, work
from fastgrpo.bench.shapes import SHAPES
from fastgrpo.cli.numbers import positive_float, positive_int
from fastgrpo.policy.precision import default_device

ROWS = (8, 16, 32, 64, 128, 256)
BITS = (16, 4)
_GPU_MINUTES = 7.5
_PEERS_ON_A_CPU = ("transformers", "trl")


def run(argv: Sequence[str]) -> int:
    options = _parse(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {}
    try:
        timing.measure(options, record)
    finally:
        if record:  # Save what was measured, even after an error or Ctrl-C.
            whole = results.heading(results.device_name()) | record
            print(results.save(options.output, whole, tables.markdown(whole)), end="")
    return results.exit_status(record)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fastgrpo bench",
        description="Time fastgrpo and other libraries, each at its best. Needs no download.",
    )
    on_gpu = default_device().type == "cuda"
    add = parser.add_argument
    add(
        "--parts",
        nargs="+",
        choices=timing.PARTS,
        default=timing.PARTS,
        help="what to time (default: all)",
    )
    add(
        "--model",
        default="Qwen2.5-1.5B" if on_gpu else "SmolLM2-135M",
        help=f"a Hub name, a folder, or for random weights one of {', '.join(SHAPES)} "
        "(default: %(default)s)",
    )
    add("--data", help="prompts with worked answers, such as GSM8K (default: random tokens)")
    add(
        "--prompt-tokens",
        type=positive_int,
        default=work.PROMPT_TOKENS,
        help="default: %(default)s",
    )
    add(
        "--completion-tokens",
        type=positive_int,
        help="default: 60 to 200 for the update, and 200 when sampling",
    )
    add(
        "--rows",
        nargs="+",
        type=int,
        choices=ROWS,
        help="completions per step, 8 per prompt (default: 8)",
    )
    add(
        "--bits",
        nargs="+",
        type=int,
        choices=BITS,
        help="4 for NF4 weights, 16 for unquantised (default: 16)",
    )
    add("--steps", type=positive_int, help="timed steps, after one to warm up (default: 3)")
    add(
        "--minutes",
        type=positive_float,
        default=_GPU_MINUTES if on_gpu else None,
        help=f"a time limit, which also stops a running trial (default: {_GPU_MINUTES} on a GPU)",
    )
    add_shared_flags(parser)
    parser.set_defaults(rows=[work.GROUP_SIZE], bits=[16], steps=3)

    options = parser.parse_args(argv)
    check_bits(parser, options.bits)
    check_peers(parser, options.peers)
    return options


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that any benchmark with peers has."""
    peers = [peer for peer in sweep.PEERS if not sweep.missing_package(peer)]
    if default_device().type != "cuda":
        peers = [peer for peer in peers if peer in _PEERS_ON_A_CPU]
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=sweep.PEERS,
        default=peers,
        help="the libraries to compare with (default: all that run here)",
    )
    parser.add_argument(
        "--micro-batches",
        nargs="+",
        type=int,
        choices=timing.MICRO_BATCHES,
        help="the micro-batch sizes to try for the other libraries, up to a step's rows",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default="bench-results",
        help="for results.json and results.md (default: %(default)s)",
    )


def has_bitsandbytes() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


def check_bits(parser: argparse.ArgumentParser, bits: Sequence[int]) -> None:
    if 4 in bits and not has_bitsandbytes():
        parser.error(
            "--bits 4 needs bitsandbytes. Run `pip install bitsandbytes`, or pass --bits 16."
        )


def check_peers(parser: argparse.ArgumentParser, peers: Sequence[str]) -> None:
    for peer in peers:
        package = sweep.missing_package(peer)
        if package:
            parser.error(
                f"the peer {peer} needs {package}. Run `pip install {package}`, "
                "or leave it out of --peers."
            )
