"""`python -m benchmarks`: runs the races or the count, and saves the results."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import agents, ahead, counting, images, learning, races, t4_steps, tables
from benchmarks.tasks import TASKS
from fastgrpo.bench import results
from fastgrpo.bench.shapes import SHAPES
from fastgrpo.cli import bench
from fastgrpo.cli.numbers import positive_float, positive_int
from fastgrpo.data import demo, reasoning_gym
from fastgrpo.data.rows import load_prompts
from fastgrpo.settings import files
from fastgrpo.training.config import GRPOConfig


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    device = "meta" if options.count else results.device_name()
    record: dict[str, Any] = {}

    def save() -> str:
        whole = results.heading(device) | record
        return results.save(options.output, whole, tables.markdown(whole))

    try:
        if options.count:
            _count(options, record)
        else:
            races.measure(options, record, save)
    finally:
        if record:  # Save what was measured, even after an error or Ctrl-C.
            print(save(), end="")
    return results.exit_status(record)


def _count(options: argparse.Namespace, record: dict[str, Any]) -> None:
    print("Counting on the meta device, which takes a few minutes", file=sys.stderr, flush=True)
    record["counted"] = list(counting.cases())
    record["modelled"] = list(counting.decode_cases(options.rows, options.bits))
    if 4 in options.bits:
        record["t4_steps"] = list(t4_steps.cases())


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Race fastgrpo against TRL on real tasks, or count a GPU's work without one.",
    )
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument(
        "--count",
        action="store_true",
        help="count FLOPs, kernel launches and bytes, on torch's meta device",
    )
    mode.add_argument("--parts", nargs="+", choices=races.PARTS, help="the races to run")
    bench.add_shared_flags(parser)
    _add_counting_flags(parser.add_argument_group("for --count").add_argument)
    _add_race_flags(parser.add_argument_group("for --parts").add_argument)
    options = parser.parse_args(argv)

    if options.count:
        if options.bits is None:
            options.bits = [4, 16] if bench.has_bitsandbytes() else [16]
        bench.check_bits(parser, options.bits)
        return options
    bench.check_peers(parser, options.peers)
    try:
        _settle_races(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return options


def _settle_races(options: argparse.Namespace) -> None:
    """Fills in the model and the task, and raises if the flags do not go together."""
    options.gym = None
    if options.config:
        _apply_config(options)
    if not options.model:
        options.model = images.MODEL if "images" in options.parts else demo.MODEL
    if options.model in SHAPES:
        raise ValueError(
            f"{options.model} has random weights, and these parts need a real model. "
            "Leave out --model."
        )
    if "ahead" in options.parts:
        if not options.data:
            raise ValueError(
                "--parts ahead needs real prompts. Give --data, for example a file of GSM8K."
            )
        load_prompts(options.data)  # A bad file is reported now, and not by every run.
    if options.target > 1:
        raise ValueError("--target is a share of the prompts, at most 1. For 85%, pass 0.85.")


def _apply_config(options: argparse.Namespace) -> None:
    settings = files.read(options.config)
    data = str(settings.get("data"))
    if not data.startswith(reasoning_gym.PREFIX):
        raise ValueError(
            "--config takes a settings file whose data is a reasoning-gym task, "
            "as in examples/gcd.yaml."
        )
    length = settings.get("max_completion_length") or GRPOConfig.max_completion_length
    options.model = options.model or settings.get("model")
    options.task = [data]
    options.gym = {
        "data": data,
        "system_prompt": settings.get("system_prompt"),
        "max_completion_length": length,
    }


def _add_counting_flags(add: Callable[..., object]) -> None:
    add(
        "--rows",
        nargs="+",
        type=int,
        choices=bench.ROWS,
        default=counting.DECODE_ROWS,
        help="completions in a decode step, 8 per prompt (default: 8 32 128)",
    )
    add(
        "--bits",
        nargs="+",
        type=int,
        choices=bench.BITS,
        help="4 for NF4 weights, 16 for unquantised (default: both)",
    )


def _add_race_flags(add: Callable[..., object]) -> None:
    add(
        "--model",
        help=f"a Hub name or a folder (default: {demo.MODEL}; for images, {images.MODEL})",
    )
    add("--data", help="for ahead: a file of prompts, such as GSM8K")
    add(
        "--completion-tokens",
        type=positive_int,
        help=f"default: {ahead.MAX_TOKENS} for ahead, and {images.MAX_TOKENS} for images",
    )
    add(
        "--steps",
        type=positive_int,
        help=f"default: at most {learning.STEPS} for learning, {ahead.STEPS} for ahead, "
        f"{agents.STEPS} for agents and {images.STEPS} for images",
    )
    add("--minutes", type=positive_float, help="a time limit, which also stops a running race")
    add(
        "--settings",
        action="append",
        type=_json_object,
        metavar="JSON",
        help="fields of fastgrpo's GRPOConfig. Repeat it for each row of the table",
    )
    add(
        "--trl-settings",
        action="append",
        type=_json_object,
        metavar="JSON",
        help="the same for TRL's GRPOConfig",
    )
    add(
        "--task",
        nargs="+",
        choices=[name for name, task in TASKS.items() if task.game is None],
        default=["largest", "last-word"],
        help="default: largest last-word",
    )
    add(
        "--config",
        type=Path,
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
        fields = json.loads(text)
        if isinstance(fields, dict):
            return fields
    raise argparse.ArgumentTypeError(
        f"""{text} must be a JSON object, such as '{{"learning_rate": 3e-4}}'"""
    )
