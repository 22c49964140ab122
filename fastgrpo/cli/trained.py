"""Loads a trained model for `eval` and `export`, with the base model quantised as it was in training."""

import argparse
from pathlib import Path
from typing import Any

from torch import nn

from fastgrpo.fast_model import FastModel
from fastgrpo.model.export.adapter import base_bits


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a run's output folder, a checkpoint, or any adapter or model")
    add("--load-in-4bit", action=argparse.BooleanOptionalAction, help="default: the same as in training")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: chosen for the device")
    add("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")
    add("--allow-pickle", action="store_true", help="load weights from a .bin file, which can run code")


def load(args: argparse.Namespace, **options: Any) -> nn.Module:
    bits = base_bits(Path(args.model).expanduser()) if args.load_in_4bit is None else 4 * args.load_in_4bit
    model, _ = FastModel.from_pretrained(
        args.model,
        dtype=args.dtype,
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        device_map="cpu" if args.cpu else None,
        trust_remote_code=args.trust_remote_code,
        allow_pickle=args.allow_pickle,
        **options,
    )
    return model
