"""Reads the flags of the commands that take a trained model, and loads it as it was in training."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fastgrpo.cli import flags
from fastgrpo.cli.numbers import without_exponents
from fastgrpo.fast_model import FastModel
from fastgrpo.policy.loading import bits_as_saved
from fastgrpo.policy.policy import Policy
from fastgrpo.settings.declaring import Setting, declared
from fastgrpo.settings.model import LoadingSettings, ModelSettings
from fastgrpo.util.text import printable


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str], settings: Mapping[str, Setting]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Adds the model, the flags for loading it and those for `settings`, and reads `argv`.

    Returns argparse's result, and the values of the settings that were given.
    """
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run's output folder, a checkpoint, or any adapter or model",
    )
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    settings = {**declared(LoadingSettings), **settings}
    flags.add(parser, settings, bare_switches=True)
    args = parser.parse_args(without_exponents(argv))
    return args, {"model": args.model, **flags.given(args, settings)}


def load(settings: ModelSettings, *, on_cpu: bool) -> nn.Module:
    model, _ = FastModel.from_pretrained(
        settings.model,
        max_seq_length=settings.max_seq_length,
        dtype=settings.dtype,
        **_quantisation(settings),
        device_map="cpu" if on_cpu else None,
        trust_remote_code=settings.trust_remote_code,
        allow_pickle=settings.allow_pickle,
    )
    say_which_step(settings.model, model)
    return model


def say_which_step(name: str, model: nn.Module) -> None:
    step = Policy.of(model).run.step
    if step:
        print(printable(f"{name}: the weights of step {step:,}"), file=sys.stderr)


def _quantisation(settings: ModelSettings) -> dict[str, Any]:
    """Without a flag, a model opens in the bits that it was saved with, and else unquantised."""
    if settings.load_in_4bit is not None:
        return {"load_in_4bit": settings.load_in_4bit}
    name = os.path.expanduser(settings.model)  # noqa: PTH111  (It may be a Hub name.)
    bits = bits_as_saved(name, {"trust_remote_code": settings.trust_remote_code}, None)
    return {"load_in_4bit": bits == 4, "load_in_8bit": bits == 8}
