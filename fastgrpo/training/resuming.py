"""Makes a resumed run follow its own config, where transformers would restore the checkpoint's."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerState, TrainingArguments

_HYPERPARAMETERS = ("weight_decay", "betas", "eps")
_INTERVALS = ("logging_steps", "eval_steps", "save_steps")  # that `TrainerState` has a copy of


class ConfigOverCheckpoint(TrainerCallback):
    def __init__(self) -> None:
        self._groups: list[dict[str, Any]] = []  # the optimizer's, as the config made them

    def remember(self, optimizer: Optimizer) -> None:
        """Call it after the scheduler is made, and before a checkpoint is loaded."""
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._groups = [dict(group) for group in optimizer.param_groups]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: object, **parts: Any
    ) -> None:
        if state.global_step:
            _restore_intervals(args, state)
            self._restore_optimizer(parts["optimizer"], parts["lr_scheduler"])

    def _restore_optimizer(self, optimizer: Optimizer, scheduler: Any) -> None:
        pairs = zip(optimizer.param_groups, self._groups, strict=True)
        for index, (group, asked) in enumerate(pairs):
            if isinstance(scheduler, LambdaLR):  # as nearly all of transformers' schedules are
                group |= {name: asked[name] for name in _HYPERPARAMETERS if name in asked}
                factor = scheduler.lr_lambdas[index](scheduler.last_epoch)
                group["lr"] = asked["initial_lr"] * factor
                scheduler.get_last_lr()[index] = group["lr"]
            elif group.get("initial_lr"):
                group["lr"] *= asked["initial_lr"] / group["initial_lr"]
            group["initial_lr"] = asked["initial_lr"]
        scheduler.base_lrs = [asked["initial_lr"] for asked in self._groups]


def _restore_intervals(args: TrainingArguments, state: TrainerState) -> None:
    for name in _INTERVALS:
        steps = getattr(args, name)
        if steps is None:
            continue
        if steps < 1:  # a share of the run
            steps = math.ceil(state.max_steps * steps)
        setattr(state, name, steps)
