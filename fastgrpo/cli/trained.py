"""Loads a trained model for `eval`, `chat` and `export`, with the base model quantised as it was in training."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from fastgrpo.cli.numbers import without_exponents
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.loading import bits_as_saved
from fastgrpo.policy.precision import Bits


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        metavar="MODEL",
        help="a run's output folder, a checkpoint, or any adapter or model",
    )
    add("--model", help="another way to give it")
    add(
        "--load-in-4bit",
        action=argparse.BooleanOptionalAction,
        help="default: the same as in training",
    )
    add(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: chosen for the device"
    )
    add("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    add(
        "--trust-remote-code",
        action="store_true",
        help="run the Python code that comes with the model",
    )
    add(
        "--allow-pickle",
        action="store_true",
        help="load weights from a .bin file, which can run code",
    )


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    args = parser.parse_args(without_exponents(argv))
    if (args.folder is None) == (args.model is None):
        parser.error(f"name one model, right after the command, as in `{parser.prog} outputs`.")
    args.model = args.model or args.folder
    return args


def load(args: argparse.Namespace, **options: Any) -> nn.Module:
    model, _ = FastModel.from_pretrained(
        args.model,
        dtype=args.dtype,
        **quantisation(args, default=None),
        device_map="cpu" if args.cpu else None,
        trust_remote_code=args.trust_remote_code,
        allow_pickle=args.allow_pickle,
        **options,
    )
    return model


def quantisation(flags: Any, default: Bits) -> dict[str, Any]:
    """`FastModel.from_pretrained`'s keywords. Without a flag they follow what was saved, and failing that `default`."""
    if flags.load_in_4bit is not None:
        return {"load_in_4bit": flags.load_in_4bit}
    name = os.path.expanduser(flags.model)  # noqa: PTH111  (It may be a Hub name.)
    bits = bits_as_saved(name, {"trust_remote_code": flags.trust_remote_code}, default)
    return {"load_in_4bit": bits == 4, "load_in_8bit": bits == 8}
