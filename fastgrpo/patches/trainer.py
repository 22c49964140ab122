"""Shims for transformers' `Trainer` and `TrainingArguments`."""

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import (
    is_mps_available,
    is_npu_available,
    is_torch_xla_available,
    is_xpu_available,
)
from transformers import Trainer, TrainingArguments
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_callback import ExportableState

Arguments = TypeVar("Arguments", bound=TrainingArguments)

HAS_WARMUP_RATIO = "warmup_ratio" in TrainingArguments.__dataclass_fields__
# transformers renamed the first to the second, and for now has both.
CHECKPOINTING_FIELDS = [
    field.name
    for field in dataclasses.fields(TrainingArguments)
    if field.name in ("gradient_checkpointing", "activation_checkpointing")
]


class OwnCheckpoints(Trainer):
    """Replaces `Trainer`'s saving, which can leave half a checkpoint and can wait for ranks that have failed."""

    def _checkpoint(self) -> None:
        """Called on every rank when a checkpoint is due."""
        raise NotImplementedError

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self._checkpoint()

    def _write_model(self, folder: Path) -> None:
        Trainer.save_model(self, str(folder), _internal_call=True)

    def _write_progress(self, folder: Path, final: Path) -> None:
        """Write the optimizer's, scheduler's and trainer's state, for a checkpoint that will be renamed to `final`."""
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(str(folder))
        if best := getattr(self.state, "best_global_step", None):
            path = final.with_name(f"checkpoint-{best}")
            if path == final or path.exists():
                self.state.best_model_checkpoint = str(path)
        states: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks = {
            name: own if len(own) > 1 else own[0] for name, own in states.items()
        }
        self.state.save_to_json(str(folder / "trainer_state.json"))

    def _upload(self, checkpoint: Path) -> None:
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))


class _Token(str):
    """A secret that survives copying, and becomes None when it is pickled."""

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(None), ()

    def __copy__(self) -> "_Token":
        return self

    def __deepcopy__(self, _: object) -> "_Token":
        return self


def keep_tokens_out_of_pickles(args: TrainingArguments) -> None:
    """`Trainer` pickles its arguments into every checkpoint, and uploads them with the model."""
    for holder in (vars(args), getattr(args, "model_init_kwargs", None)):
        for name in ("hub_token", "push_to_hub_token", "token"):
            if isinstance(holder, dict) and isinstance(holder.get(name), str):
                holder[name] = _Token(holder[name])


def rebuilt_arguments(args: Arguments, **changes: Any) -> Arguments:
    """A copy of `args` with `changes`, and with all that transformers derives from them derived again."""
    if not hasattr(args, "mixed_precision"):
        # Older releases hand the precision to accelerate in this variable, and never take it back.
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    return dataclasses.replace(args, **changes)


def warmup_steps(steps: float, ratio: float | None) -> float:
    """transformers 5 has no `warmup_ratio`, and reads `warmup_steps` below 1 as one."""
    if ratio is not None and not 0 <= ratio <= 1:
        raise ValueError(
            f"warmup_ratio={ratio!r} is not a share of the steps. It must be from 0 to 1."
        )
    return steps or min(ratio or 0, math.nextafter(1, 0))


def has_no_accelerator() -> bool:
    others = (is_mps_available, is_xpu_available, is_npu_available, is_torch_xla_available)
    return not (torch.cuda.is_available() or any(available() for available in others))


def use_one_gpu(args: TrainingArguments) -> None:
    """Seeing two GPUs in one process, `Trainer` would wrap the model in `DataParallel` and double the batch."""
    args._n_gpu = min(args.n_gpu, 1)


def drop_progress_bar(trainer: Trainer) -> bool:
    """Returns whether there was one, which is another class in a notebook."""
    return trainer.pop_callback(DEFAULT_PROGRESS_CALLBACK) is not None


def note_batch_size(trainer: Trainer) -> None:
    """Call it after changing the batch size in `trainer.args`."""
    trainer._train_batch_size = trainer.args.train_batch_size


def ensure_loss_scaling(accelerator: Accelerator) -> None:
    """accelerate scales an fp16 loss only on accelerators, but fp16 gradients underflow on a CPU too."""
    is_deepspeed = accelerator.distributed_type == "DEEPSPEED"  # It has a scaler of its own.
    if accelerator.mixed_precision == "fp16" and accelerator.scaler is None and not is_deepspeed:
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type)


@contextmanager
def forward_restored(model: torch.nn.Module) -> Iterator[None]:
    """For mixed precision, accelerate wraps a model's `forward` in autocast and never takes that off again."""
    before = {name: vars(model).get(name) for name in ("forward", "_original_forward")}
    try:
        yield
    finally:
        for name in before:
            vars(model).pop(name, None)
        vars(model).update({name: method for name, method in before.items() if method is not None})
