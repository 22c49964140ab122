"""Makes a resumed run follow its own config, where transformers would bring back the values of the checkpoint."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerState, TrainingArguments

_HYPERPARAMETERS = ("weight_decay", "betas", "eps")


class ConfigOverCheckpoint(TrainerCallback):
    def __init__(self) -> None:
        self._groups: list[dict[str, Any]] = []

    def remember(self, optimizer: Optimizer) -> None:
        """Call it after the scheduler is made, and before a checkpoint is loaded."""
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._groups = [dict(group) for group in optimizer.param_groups]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: object, **parts: Any
    ) -> None:
        if not state.global_step:
            return
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if (steps := getattr(args, name)) is not None:
                setattr(state, name, math.ceil(state.max_steps * steps) if steps < 1 else steps)

        scheduler = parts["lr_scheduler"]
        for index, (group, asked) in enumerate(
            zip(parts["optimizer"].param_groups, self._groups, strict=True)
        ):
            if isinstance(scheduler, LambdaLR):  # as nearly all of transformers' schedules are
                group |= {name: asked[name] for name in _HYPERPARAMETERS if name in asked}
                group["lr"] = asked["initial_lr"] * scheduler.lr_lambdas[index](
                    scheduler.last_epoch
                )
                scheduler.get_last_lr()[index] = group["lr"]
            elif group.get("initial_lr"):
                group["lr"] *= asked["initial_lr"] / group["initial_lr"]
            group["initial_lr"] = asked["initial_lr"]
        scheduler.base_lrs = [asked["initial_lr"] for asked in self._groups]
