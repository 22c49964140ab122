"""Shims for transformers' `Trainer` and `TrainingArguments`."""

import dataclasses
import math
import os
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import is_mps_available, is_npu_available, is_torch_xla_available, is_xpu_available
from transformers import Trainer, TrainingArguments

Arguments = TypeVar("Arguments", bound=TrainingArguments)

HAS_WARMUP_RATIO = "warmup_ratio" in TrainingArguments.__dataclass_fields__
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


def warmup_steps(steps: float, ratio: float | None) -> float:
    """transformers 5 has no `warmup_ratio`, and reads `warmup_steps` below 1 as one."""
    if ratio is not None and not 0 <= ratio <= 1:
        raise ValueError(f"warmup_ratio={ratio!r} is not a share of the steps. It must be from 0 to 1.")
    return steps or min(ratio or 0, math.nextafter(1, 0))


def has_no_accelerator() -> bool:
    others = (is_mps_available, is_xpu_available, is_npu_available, is_torch_xla_available)
    return not (torch.cuda.is_available() or any(available() for available in others))


def use_one_gpu(args: TrainingArguments) -> None:
    """Seeing two GPUs in one process, `Trainer` would wrap the model in `DataParallel` and double the batch."""
    args._n_gpu = min(args.n_gpu, 1)


def note_batch_size(trainer: Trainer) -> None:
    """Call it after changing the batch size in `trainer.args`."""
    trainer._train_batch_size = trainer.args.train_batch_size


def ensure_loss_scaling(accelerator: Accelerator) -> None:
    """accelerate scales an fp16 loss only on accelerators, but fp16 gradients underflow on a CPU too."""
    if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type)
