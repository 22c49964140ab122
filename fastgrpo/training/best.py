"""Makes transformers choose a run's best checkpoint fairly, and drop no weights unscored."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.trainer import set_best_checkpoint
from fastgrpo.runs.checkpoints import Checkpoints, first_step
from fastgrpo.runs.history import History, Subject
from fastgrpo.runs.recorder import Recorder


def best_metric(args: TrainingArguments) -> str | None:
    """The name under which the metric that ranks checkpoints is logged."""
    name = args.metric_for_best_model
    return "eval_" + name.removeprefix("eval_") if name else None


class BestCheckpoint(TrainerCallback):
    """transformers' own state has the best one's old path, and a score on whatever data it had.

    So a resumed run finds its best checkpoint anew, in its history.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._own = Checkpoints(Path())
        self._start: Path | None = None
        self._first_step = 0
        self._subjects: Sequence[Subject] = ()

    @contextmanager
    def during_a_run(
        self,
        args: TrainingArguments,
        own: Checkpoints,
        start: Path | None,
        resumed: History,
        subjects: Sequence[Subject],
        *,
        has_steps_left: bool,
    ) -> Iterator[None]:
        """`subjects` are those of this run's evaluations."""
        self._own = own
        self._start = start
        self._first_step = first_step(start)
        self._subjects = subjects if has_steps_left else ()  # With none, the earlier choice stands.
        with ExitStack() as stack:
            if best_metric(args) and args.save_total_limit == 1:
                # At the end, transformers would delete the newest checkpoint.
                stack.enter_context(replaced(args, save_total_limit=2))
            if self._missed_its_evaluation(args, resumed, has_steps_left=has_steps_left):
                stack.enter_context(replaced(args, eval_on_start=True))
            yield
        self._start = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: Any
    ) -> None:
        self._choose(args, state)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: Any
    ) -> None:
        if state.global_step == self._first_step:  # transformers does not rank this evaluation.
            self._choose(args, state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """This comes once more after the last step, whatever made that the last."""
        step = state.global_step
        is_last = control.should_training_stop or step >= state.max_steps
        if not is_last or step == self._first_step:
            return
        history = self._recorder.history
        metric = best_metric(args)
        if args.load_best_model_at_end and metric and not history.was_scored(metric, step):
            control.should_evaluate = True
            control.should_save = True
        if history.stop_reason or args.save_strategy != "no":
            control.should_save |= self._recorder.saved_step < step

    def bring_home(self, state: TrainerState, *, copies: bool) -> None:
        """A run that has branched from another needs its own copy of the best checkpoint."""
        if not state.best_model_checkpoint:
            return
        best = Path(state.best_model_checkpoint)
        if best.parent.resolve() != self._own.root.resolve():
            step = first_step(best)
            if copies:
                self._own.adopt(best, step)
            state.best_model_checkpoint = str(self._own.path(step))

    def _missed_its_evaluation(
        self, args: TrainingArguments, resumed: History, *, has_steps_left: bool
    ) -> bool:
        """Whether the run was stopped in an evaluation, which might have been its best."""
        metric = best_metric(args)
        if not (self._start and metric and args.load_best_model_at_end):
            return False
        interval = args.eval_steps or 0
        was_due = interval >= 1 and self._first_step % interval == 0
        return (was_due or not has_steps_left) and not resumed.was_scored(metric, self._first_step)

    def _choose(self, args: TrainingArguments, state: TrainerState) -> None:
        metric = best_metric(args)
        if self._start is None or metric is None:
            return
        stored = Checkpoints(self._start.parent)
        scores = self._recorder.history.scores(metric, self._subjects)
        scores = [each for each in scores if each.in_training and stored.path(each.step).exists()]
        if not scores:
            set_best_checkpoint(state, None, None, None)
            return
        sign = 1 if args.greater_is_better else -1
        best = max(scores, key=lambda score: sign * score.value)
        set_best_checkpoint(state, best.value, best.step, str(stored.path(best.step)))
