"""Shims for transformers' `Trainer` and `TrainingArguments`."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate import utils as devices
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_callback import ExportableState

from fastgrpo.runs.checkpoints import TRAINER_STATE

Arguments = TypeVar("Arguments", bound=TrainingArguments)

HAS_WARMUP_RATIO = "warmup_ratio" in TrainingArguments.__dataclass_fields__
# transformers renamed the first to the second, and for now has both.
CHECKPOINTING_FIELDS = [
    field.name
    for field in dataclasses.fields(TrainingArguments)
    if field.name in ("gradient_checkpointing", "activation_checkpointing")
]


def replace_checkpoints(trainer: Trainer, save: Callable[[], None]) -> None:
    """`Trainer`'s own saving can leave half a checkpoint, and wait for ranks that have failed."""
    trainer._save_checkpoint = lambda *_, **__: save()


def write_model(trainer: Trainer, folder: Path) -> None:
    Trainer.save_model(trainer, str(folder), _internal_call=True)


def write_progress(trainer: Trainer, folder: Path, final: Path) -> None:
    """The optimizer's, scheduler's and trainer's state, for a checkpoint that will be `final`."""
    if not trainer.args.save_only_model:
        trainer._save_optimizer_and_scheduler(str(folder))
    note_best_checkpoint(trainer.state, final)
    states: dict[str, list[Any]] = {}
    for callback in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(callback, ExportableState):
            states.setdefault(type(callback).__name__, []).append(callback.state())
    trainer.state.stateful_callbacks = {
        name: own if len(own) > 1 else own[0] for name, own in states.items()
    }
    trainer.state.save_to_json(str(folder / TRAINER_STATE))


def note_best_checkpoint(state: TrainerState, being_written: Path) -> None:
    """Newer releases keep the best step, and name its checkpoint as they save."""
    best_step = getattr(state, "best_global_step", None)
    if not best_step:
        return
    best = being_written.with_name(f"checkpoint-{best_step}")
    if best == being_written or best.exists():
        state.best_model_checkpoint = str(best)


def set_best_checkpoint(
    state: TrainerState, score: float | None, step: int | None, path: str | None
) -> None:
    state.best_metric = score
    state.best_model_checkpoint = path
    if hasattr(state, "best_global_step"):
        state.best_global_step = step


def load_weights(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_from_checkpoint(str(checkpoint))


def upload(trainer: Trainer, checkpoint: Path) -> None:
    if trainer.args.push_to_hub:
        trainer._push_from_checkpoint(str(checkpoint))


def replace_uploads(
    trainer: Trainer, upload_checkpoint: Callable[[Path], None], wait: Callable[[], None]
) -> None:
    """`Trainer` would upload everything in `output_dir`."""
    trainer._push_from_checkpoint = lambda folder: upload_checkpoint(Path(folder))
    trainer._finish_current_push = wait


def fix_folders(args: TrainingArguments) -> None:
    """Makes them absolute, since a tool or a reward may change the working folder."""
    for name in ("output_dir", "logging_dir"):  # Newer releases have only the first.
        folder = vars(args).get(name)
        if folder and "://" not in str(folder):
            setattr(args, name, str(Path(folder).expanduser().absolute()))


class _Token(str):
    """A secret that survives copying, and becomes None when it is pickled."""

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(None), ()

    def __copy__(self) -> "_Token":
        return self

    def __deepcopy__(self, _: object) -> "_Token":
        return self


def keep_tokens_out_of_pickles(args: TrainingArguments) -> None:
    """`Trainer` pickles its arguments into every checkpoint, which may be shared."""
    for holder in (vars(args), getattr(args, "model_init_kwargs", None)):
        if not isinstance(holder, dict):
            continue
        for name in ("hub_token", "push_to_hub_token", "token"):
            if isinstance(holder.get(name), str):
                holder[name] = _Token(holder[name])


def rebuilt_arguments(args: Arguments, **changes: Any) -> Arguments:
    """A copy of `args` with `changes`, from which transformers derives its values again."""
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
    return not (
        torch.cuda.is_available()
        or devices.is_mps_available()
        or devices.is_xpu_available()
        or devices.is_npu_available()
        or devices.is_torch_xla_available()
    )


def use_one_gpu(args: TrainingArguments) -> None:
    """With two GPUs in one process, `Trainer` would use `DataParallel` and double the batch."""
    args._n_gpu = min(args.n_gpu, 1)


def drop_progress_bar(trainer: Trainer) -> bool:
    """Returns whether there was one, which is another class in a notebook."""
    return trainer.pop_callback(DEFAULT_PROGRESS_CALLBACK) is not None


def note_batch_size(trainer: Trainer) -> None:
    """Call it after changing the batch size in `trainer.args`."""
    trainer._train_batch_size = trainer.args.train_batch_size


def ensure_loss_scaling(accelerator: Accelerator) -> None:
    """accelerate scales an fp16 loss only on accelerators, but it underflows on a CPU too."""
    is_deepspeed = accelerator.distributed_type == "DEEPSPEED"  # It has a scaler of its own.
    if accelerator.mixed_precision == "fp16" and accelerator.scaler is None and not is_deepspeed:
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type)


@contextmanager
def forward_restored(model: torch.nn.Module) -> Iterator[None]:
    """For mixed precision, accelerate wraps a model's `forward` in autocast for good."""
    before = {name: vars(model).get(name) for name in ("forward", "_original_forward")}
    try:
        yield
    finally:
        for name, method in before.items():
            vars(model).pop(name, None)
            if method is not None:
                vars(model)[name] = method
