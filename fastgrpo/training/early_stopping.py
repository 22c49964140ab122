"""Ends a run once its held-out score has stopped improving."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from fastgrpo.runs.records import points


@dataclass(eq=False)
class EarlyStopping(TrainerCallback):
    """Unlike transformers' own callback it counts from the log, so a resumed run goes on with the same count."""

    explain: Callable[[str], None]

    def on_evaluate(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not (patience := args.early_stopping_patience) or state.global_step >= state.max_steps:
            return
        name, sign = (
            args.metric_for_best_model.removeprefix("eval_"),
            1 if args.greater_is_better else -1,
        )
        scores = [
            sign * value
            for step, value in dict(points(state.log_history, f"eval_{name}")).items()
            if step
        ]
        if scores and len(scores) - 1 - scores.index(max(scores)) >= patience:
            control.should_training_stop = True
            self.explain(
                f"The held-out {name} had not improved for {patience} evaluation{'s' * (patience > 1)}."
            )
