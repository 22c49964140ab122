"""Ends a run once its held-out score has stopped improving."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from fastgrpo.runs.recorder import Recorder
from fastgrpo.util.ranks import Ranks


@dataclass(eq=False)
class EarlyStopping(TrainerCallback):
    """It counts from the run's history, so a resumed run goes on with the same count."""

    recorder: Recorder
    ranks: Ranks

    def on_evaluate(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        patience = args.early_stopping_patience
        subject = self.recorder.subject
        in_training = subject is not None and subject["in_training"]
        if not (patience and in_training) or state.global_step >= state.max_steps:
            return
        name = args.metric_for_best_model.removeprefix("eval_")
        waited = self._evaluations_since_the_best(f"eval_{name}", args.greater_is_better)
        with self.ranks.together():  # Only the first rank's history is stored, so it decides.
            waited = self.ranks.gather(waited)[0]
        if waited >= patience:
            control.should_training_stop = True
            evaluations = "evaluation" if patience == 1 else "evaluations"
            reason = f"The held-out {name} had not improved for {patience} {evaluations}."
            self.recorder.note_stop(state.global_step, reason)

    def _evaluations_since_the_best(self, metric: str, greater_is_better: bool) -> int:
        found = self.recorder.history.scores(metric)
        by_step = {each.step: each.value for each in found if each.in_training and each.step > 0}
        scores = list(by_step.values())
        if not scores:
            return 0
        best = max(scores) if greater_is_better else min(scores)
        return len(scores) - 1 - scores.index(best)
