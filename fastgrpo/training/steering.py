"""`Steering` gives the optimizer the run's own learning rate, and acts when the run collapses."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.amp import GradScaler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fastgrpo.episodes.scored import ScoredGroup
from fastgrpo.runs.history import COLLAPSE, RECOVERY, TAKEN_BACK
from fastgrpo.training.batch import Batch
from fastgrpo.training.collapse import Collapse, CollapseWatch
from fastgrpo.training.metrics import Metrics
from fastgrpo.training.rollouts import Rollouts
from fastgrpo.training.saving import Saver
from fastgrpo.training.snapshot import Snapshot, trained_weights
from fastgrpo.training.step_size import TRIAL_BATCHES, StepSize
from fastgrpo.util.ranks import RankError, Ranks
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


class Steering(TrainerCallback):
    """For one run. `step_size` is None if the rate is the user's, and `watch` if it is turned off."""

    def __init__(
        self,
        saver: Saver,
        ranks: Ranks,
        metrics: Metrics,
        step_size: StepSize | None,
        watch: CollapseWatch | None,
        rollouts: Rollouts,
    ) -> None:
        self._saver = saver
        self._ranks = ranks
        self._metrics = metrics
        self._step_size = step_size
        self._watch = watch
        self._rollouts = rollouts
        self._has_collapsed = False  # and has not gone back, since the rate is the user's
        self._model = saver.trainer.model
        # The weights from before the first steps, until it is clear that those have helped.
        self._start = Snapshot(self._model) if step_size else None
        self._scheduled: list[float] = []  # each group's rate, as the scheduler set it
        self.rate: float | None = None  # of the latest step, if the run chose it

    # In a step

    def sampled(self, groups: Sequence[ScoredGroup], step: int) -> None:
        """The weights of `step`, which the model still has, gave these groups."""
        if self._step_size:
            self._step_size.note_rewards(groups)
        if self._watch and self._watch.sampled(groups, step) and self._has_collapsed:
            self._has_collapsed = False
            self._tell(step, RECOVERY, f"By step {step:,} the run had recovered.")

    def hinted(self) -> None:
        """The step learns from hints."""
        if self._step_size:
            self._step_size.note_hints()

    def choose_rate(
        self, step: Batch, scaler: GradScaler | None, *, is_new: bool, pull: float
    ) -> None:
        """Call it once the gradient is complete and finite."""
        step_size = self._step_size
        if step_size is None:
            return
        loss_scale = scaler.get_scale() if scaler else 1.0
        step_size.choose(self._model, step, loss_scale=loss_scale, is_new=is_new, pull=pull)
        # Ranks may round differently, and their weights must stay equal.
        step_size.rate = self._ranks.gather(step_size.rate)[0]
        self._metrics.add(
            {"step_size/confidence": step_size.confidence, "step_size/move": step_size.move}
        )

    def on_pre_optimizer_step(
        self, args: TrainingArguments, *_: Any, optimizer: Any, **__: Any
    ) -> None:
        """A schedule, such as a warm-up, multiplies the chosen rate."""
        if self._step_size is None:
            return
        self._scheduled = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = self._step_size.rate * min(group["lr"] / args.learning_rate, 1.0)
        self.rate = optimizer.param_groups[0]["lr"]

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        for group, scheduled in zip(optimizer.param_groups, self._scheduled, strict=False):
            group["lr"] = scheduled

    def on_step_end(
        self, args: object, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        """It comes before the step's evaluation and checkpoint, which so get the restored weights."""
        is_stored = control.should_save or control.should_training_stop
        with self._ranks.together(), self._ranks.signals.allowed():
            self._end_the_trial(state, parts["optimizer"])
            self._look_for_a_collapse(state, parts["optimizer"], is_stored=is_stored)

    def _end_the_trial(self, state: TrainerState, optimizer: Any) -> None:
        """Bold steps on noise only harm a model. A run that is about to end keeps them."""
        if self._start is None or self._step_size is None:
            return
        has_passed = self._ranks.gather(self._step_size.has_passed_its_trial)[0]
        if has_passed is None:
            return
        start = self._start
        self._start = None
        if has_passed or state.max_steps - state.global_step < TRIAL_BATCHES:
            return
        start.restore()
        self._forget_the_way_here(optimizer)
        self._step_size.wait_for_evidence()
        if self._watch:
            self._watch.start_again()
        sentence = (
            f"Up to step {state.global_step:,}, neither the rewards nor the gradients showed more "
            "than noise, so those steps were taken back. The run goes on with small steps, which "
            "grow when it learns. If they stay small, check the rewards with a dry run, or put "
            "more prompts in a step."
        )
        self._tell(state.global_step, TAKEN_BACK, sentence)

    def _look_for_a_collapse(self, state: TrainerState, optimizer: Any, *, is_stored: bool) -> None:
        step = state.global_step
        watch = self._watch
        if watch is None or watch.good is None:
            return
        collapse = None
        if not self._has_collapsed:
            collapse = watch.examine(step, is_stored=is_stored, is_last=step == state.max_steps)
        elif is_stored or watch.has_huge_weights():
            collapse = watch.examine_alone()
        self._metrics.add(watch.measured_at(step))
        if collapse and self._step_size:
            self._go_back(collapse, step, optimizer)
        elif collapse:
            self._leave_the_weights(collapse, step)
        is_in_doubt = self._has_collapsed or watch.doubted_since is not None
        self._saver.last_good_step = watch.sound_step if is_in_doubt else None

    def _forget_the_way_here(self, optimizer: Any) -> None:
        """The model has earlier weights again. The momentum would lead it to the same place."""
        optimizer.state.clear()
        self._saver.state.batch = None
        self._rollouts.restart()

    @contextmanager
    def in_charge(self, trainer: Trainer) -> Iterator[None]:
        """Train inside this block. If ruined weights stop the run, no checkpoint gets them."""
        trainer.add_callback(self)
        try:
            yield
        except (FloatingPointError, RankError):
            collapse = None
            if self._watch and not self._saver.is_ruined:
                collapse = self._watch.examine_alone()
            if collapse:
                self._saver.is_ruined = True
                self._keep_the_last_good(collapse, trainer.state.global_step)
            raise
        finally:
            trainer.remove_callback(self)

    # After a collapse

    def _go_back(self, collapse: Collapse, step: int, optimizer: Any) -> None:
        assert self._watch
        assert self._step_size
        good_step = self._watch.go_back()
        self._forget_the_way_here(optimizer)
        self._step_size.go_more_gently()
        sentence = (
            f"The run collapsed by step {step:,}. {collapse.evidence} It went back to the weights "
            f"of step {good_step:,}, and on with smaller steps."
        )
        self._tell(step, RECOVERY, sentence)

    def _leave_the_weights(self, collapse: Collapse, step: int) -> None:
        """The user's rate is followed, for as long as the model can sample."""
        self._saver.is_ruined = not collapse.is_finite
        if self._has_collapsed and collapse.is_finite:
            return
        sentence = self._keep_the_last_good(collapse, step)
        if not collapse.is_finite:
            raise FloatingPointError(sentence)

    def _keep_the_last_good(self, collapse: Collapse, step: int) -> str:
        assert self._watch
        assert self._watch.good
        good = self._watch.good
        self._has_collapsed = True
        self._saver.last_good_step = self._watch.sound_step
        sentence = f"The run collapsed by step {step:,}. {collapse.evidence}"
        if good.step and self._ranks.is_first:
            folder = self._saver.save_last_good(good.snapshot, good.step)
            sentence += f" The last good weights, of step {good.step:,}, are in {folder.name}."
        if self._step_size is None:
            sentence += " Lower learning_rate, or leave it out so that the run chooses it."
        self._tell(step, COLLAPSE, sentence)
        return sentence

    def _tell(self, step: int, kind: str, sentence: str) -> None:
        self._saver.recorder.note_event(step, kind, sentence)
        if self._ranks.is_first:
            logger.warning("fastgrpo: %s", printable(sentence))

    # In a checkpoint

    def state_dict(self) -> dict[str, Any]:
        return {
            "step_size": self._step_size.state_dict() if self._step_size else None,
            "watch": self._watch.state_dict() if self._watch else None,
            "has_collapsed": self._has_collapsed,
            "start": self._start.weights if self._start else None,
            "shapes": self._shapes(),
        }

    def _shapes(self) -> list[list[int]]:
        return [list(weight.shape) for weight in trained_weights(self._model)]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["shapes"] != self._shapes():
            return  # Another release of transformers may lay the same model out differently.
        if self._step_size and state["step_size"]:
            self._step_size.load_state_dict(state["step_size"])
            self._start = Snapshot(self._model, state["start"]) if state["start"] else None
        if self._watch and state["watch"]:
            self._watch.load_state_dict(state["watch"])
            # A run that now chooses its own rate finds the collapse again, and goes back.
            self._has_collapsed = state["has_collapsed"] and self._step_size is None
