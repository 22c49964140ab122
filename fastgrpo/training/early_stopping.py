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
        if not patience or state.global_step >= state.max_steps:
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
        by_step = self.recorder.history.comparable_scores(metric)
        scores = [score for step, score in by_step.items() if step > 0]
        if not scores:
            return 0
        best = max(scores) if greater_is_better else min(scores)
        return len(scores) - 1 - scores.index(best)
