"""`fastgrpo bench`: runs the benchmark, and writes its results as JSON and Markdown."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastgrpo.bench import (
    agents,
    ahead,
    comparison,
    counting,
    images,
    learning,
    results,
    sweep,
    t4_steps,
    timing,
    work,
)
from fastgrpo.bench.shapes import SHAPES
from fastgrpo.bench.tasks import TASKS
from fastgrpo.cli import settings
from fastgrpo.cli.numbers import positive_float, positive_int
from fastgrpo.data import demo, reasoning_gym
from fastgrpo.data.rows import load_prompts
from fastgrpo.policy.precision import default_device
from fastgrpo.util.text import printable

_GPU_MINUTES = 7.5


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    args.output.mkdir(parents=True, exist_ok=True)
    record: dict[str, Any] = {}

    def save() -> str:
        whole = results.heading(counted=args.count) | record
        text = printable(results.markdown(whole))
        (args.output / "results.json").write_text(json.dumps(whole, indent=2) + "\n")
        (args.output / "results.md").write_text(text, encoding="utf-8")
        return text

    try:
        if args.count:
            print(
                "Counting on the meta device, which takes a few minutes",
                file=sys.stderr,
                flush=True,
            )
            record["counted"] = list(counting.cases())
            record["modelled"] = list(counting.decode_cases(args.rows, args.bits))
            if 4 in args.bits:
                record["t4_steps"] = list(t4_steps.cases())
        else:
            timing.measure(args, record, save)
    finally:
        if record:  # Save what was measured, even after an error or Ctrl-C.
            print(save(), end="")
    return int(any(failure.startswith("fastgrpo") for failure in record.get("failures", ())))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    on_gpu, sizes = default_device().type == "cuda", [2**power for power in range(8)]
    shape = "Qwen2.5-1.5B" if on_gpu else "SmolLM2-135M"
    peers = [peer for peer in sweep.PEERS if not sweep.missing_package(peer)]
    parser = argparse.ArgumentParser(
        prog="fastgrpo bench",
        description="Time fastgrpo and other libraries, each at its best. Needs no download.",
    )
    add = parser.add_argument
    add_ints = partial(add, nargs="+", type=int)
    add(
        "--count",
        action="store_true",
        help="only count FLOPs, kernel launches and bytes, on torch's meta device",
    )
    add(
        "--parts",
        nargs="+",
        choices=timing.PARTS,
        default=timing.DEFAULT_PARTS,
        help="what to time (default: all but learning, ahead, agents and images, which need a real model)",
    )
    add(
        "--model",
        help=f"a Hub name, a folder, or for random weights one of {', '.join(SHAPES)} "
        f"(default: {shape}; for learning, ahead and agents, {demo.MODEL}; for images, {images.MODEL})",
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
    add_ints(
        "--bits",
        choices=(16, 4),
        help="4 for NF4 weights, 16 for unquantised (default: 16; with --count, both)",
    )
    add_ints(
        "--micro-batches",
        choices=sizes,
        help="the micro-batch sizes to try for the other libraries, up to --rows",
    )
    add(
        "--steps",
        type=positive_int,
        help=f"timed steps, after one to warm up (default: 3; {ahead.STEPS} in all for ahead, "
        f"and at most {learning.STEPS} for learning)",
    )
    add(
        "--minutes",
        type=positive_float,
        help=f"a time limit, which also stops a running trial (default: {_GPU_MINUTES} on a GPU, "
        "but none for the parts that need a real model)",
    )
    add(
        "--output",
        type=Path,
        default="bench-results",
        help="for results.json and results.md (default: %(default)s)",
    )
    _add_training_flags(parser)
    args = parser.parse_args(argv)
    args.gym = None
    if args.config:
        job, config = settings.parse(["--config", args.config])
        if not (job.data or "").startswith(reasoning_gym.PREFIX):
            parser.error(
                "--config takes a settings file whose data is a reasoning-gym task, as in examples/gcd.yaml."
            )
        args.model, args.task = args.model or job.model, [job.data]
        args.gym = {
            "data": job.data,
            "system_prompt": job.system_prompt,
            "max_completion_length": config.max_completion_length,
        }
    trains = bool(set(args.parts) & set(comparison.PARTS))
    args.model = args.model or (
        images.MODEL if "images" in args.parts else demo.MODEL if trains else shape
    )
    args.minutes = args.minutes or (_GPU_MINUTES if on_gpu and not trains else None)
    if trains and args.model in SHAPES:
        parser.error(
            f"{args.model} has random weights, and these parts need a real model. Leave out --model."
        )
    if "ahead" in args.parts:
        if not args.data:
            parser.error(
                "--parts ahead needs real prompts. Give --data, for example a file of GSM8K."
            )
        load_prompts(args.data)  # A bad file is reported now, and not by every run.
    if args.target > 1:
        parser.error("--target is a share of the prompts, at most 1. For 85%, pass 0.85.")
    has_4bit = importlib.util.find_spec("bitsandbytes") is not None
    args.rows = args.rows or (counting.DECODE_ROWS if args.count else [work.GROUP_SIZE])
    args.bits = args.bits or ([4, 16] if args.count and has_4bit else [16])
    if 4 in args.bits and not has_4bit:
        parser.error(
            "--bits 4 needs bitsandbytes. Run `pip install bitsandbytes`, or pass --bits 16."
        )
    for peer in args.peers:
        if package := sweep.missing_package(peer):
            parser.error(
                f"the peer {peer} needs {package}. Run `pip install {package}`, or leave it out of --peers."
            )
    return args


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for --parts learning, ahead, agents and images").add_argument
    add_row = partial(add, action="append", type=_json_object, metavar="JSON")
    add_row(
        "--settings", help="fields of fastgrpo's GRPOConfig. Repeat it for each row of the table"
    )
    add_row("--trl-settings", help="the same for TRL's GRPOConfig")
    add("--task", nargs="+", choices=TASKS, default=list(TASKS), help="default: all of them")
    add(
        "--config",
        metavar="FILE",
        help="for learning: take the model and a reasoning-gym task from a settings file",
    )
    add(
        "--seeds",
        type=positive_int,
        default=3,
        help="how many times each row learns each task (default: 3)",
    )
    add(
        "--target",
        type=positive_float,
        default=learning.TARGET,
        help="the score to reach (default: %(default)s)",
    )
    add(
        "--run-minutes",
        type=positive_float,
        help="a learning run fails after this much training time",
    )
    add(
        "--judge-seconds",
        type=positive_float,
        help="for ahead: make the reward an async call that takes this long",
    )
    add(
        "--tool-seconds",
        type=positive_float,
        default=agents.TOOL_SECONDS,
        help="for agents: a call's time (default: 1)",
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise argparse.ArgumentTypeError(
        f"""{text} must be a JSON object, such as '{{"learning_rate": 3e-4}}'"""
    )
