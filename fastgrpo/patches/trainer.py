"""Shims for transformers' `Trainer` and `TrainingArguments`."""

import dataclasses
import os
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from transformers import TrainingArguments

Arguments = TypeVar("Arguments", bound=TrainingArguments)

# transformers renamed the first to the second, and for now has both.
CHECKPOINTING_FIELDS = [
    field.name
    for field in dataclasses.fields(TrainingArguments)
    if field.name in ("gradient_checkpointing", "activation_checkpointing")
]


def rebuilt_arguments(args: Arguments, **changes: Any) -> Arguments:
    """A copy of `args` with `changes`, and with all that transformers derives from them derived again."""
    if not hasattr(args, "mixed_precision"):
        # Older releases hand the precision to accelerate in this variable, and never take it back.
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    return dataclasses.replace(args, **changes)


def use_one_gpu(args: TrainingArguments) -> None:
    """Seeing two GPUs in one process, `Trainer` would wrap the model in `DataParallel` and double the batch."""
    args._n_gpu = min(args.n_gpu, 1)


def ensure_loss_scaling(accelerator: Accelerator) -> None:
    """accelerate scales an fp16 loss only on accelerators, but fp16 gradients underflow on a CPU too."""
    if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type)
