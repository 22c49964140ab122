"""The care that both trainers take of a run: its folder, its history, and a last checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from fastgrpo.export.described import Description, form_of
from fastgrpo.patches import trainer as shims
from fastgrpo.patches.attributes import replaced
from fastgrpo.patches.wrappers import base_model
from fastgrpo.policy.policy import Origin, Policy
from fastgrpo.policy.prepare import pin_the_base
from fastgrpo.runs import result
from fastgrpo.runs.checkpoints import first_step
from fastgrpo.runs.folder import RunFolder, save_history, saved_history
from fastgrpo.runs.history import History, Subject
from fastgrpo.runs.recorder import Recorder
from fastgrpo.runs.run import Run, trained_prompts
from fastgrpo.runs.takeover import Takeover
from fastgrpo.training.best import BestCheckpoint, best_metric
from fastgrpo.training.resuming import ConfigOverCheckpoint
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.training.subjects import Subjects, parts_of
from fastgrpo.training.uploads import Uploads
from fastgrpo.util import staging
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)


class RunKeeper(TrainerCallback):
    """A subclass says how its trainer writes a checkpoint, and when the weights are fit for one."""

    def __init__(self, trainer: Trainer, policy: Policy | None, *, has_environment: bool) -> None:
        """`policy` is the model's own, or None for a model that is not one of ours."""
        self.trainer = trainer
        self.recorder = Recorder()
        self.folder = self._output_folder()
        self.config_over_checkpoint = ConfigOverCheckpoint()
        self.uploads = Uploads(trainer, self.description)
        self.last_good_step: int | None = None  # while the later weights are in doubt
        self._policy = policy
        self._own_run = Run()  # for a model without a policy
        self.subjects = Subjects(trainer, self.run.prompts, has_environment=has_environment)
        self._best = BestCheckpoint(self.recorder)
        self._settings: RunSettings | None = None
        self._takeover: Takeover | None = None  # until the run has taken a step
        self._first_step = 0
        self._sampling: int | None = None  # During a run, a callback's changes do not count.
        self._had_warm_start: bool | None = None  # if the history says so
        # A warm start before an earlier run is no part of this one.
        self._earlier_warm_weights = self._origin.warm_weights if self.run.step else None
        if policy:
            pin_the_base(trainer.model, policy)
        trainer.callback_handler.callbacks.insert(0, self)
        trainer.add_callback(self.recorder)
        trainer.add_callback(self._best)

    def _rewards(self) -> Mapping[str, object]:
        """The reward functions, by name."""
        raise NotImplementedError

    def _has_unsaved_step(self) -> bool:
        """Whether this process can and should save, if the run stops now."""
        raise NotImplementedError

    def _write_last_checkpoint(self) -> Path:
        raise NotImplementedError

    @property
    def run(self) -> Run:
        """The run that gave the model the weights that it has now."""
        return self._policy.run if self._policy else self._own_run

    def description(self) -> Description:
        processor = self.trainer.processing_class
        tokenizer = getattr(processor, "tokenizer", processor)
        model = base_model(self.trainer.model)
        return Description(model, tokenizer, self.run, self._origin.base_commit)

    def follow_config_on_resuming(self) -> None:
        """The trainer must then call `config_over_checkpoint.remember` as it makes a scheduler."""
        self.trainer.callback_handler.callbacks.insert(0, self.config_over_checkpoint)

    @contextmanager
    def running(self, start: Path | None, *, has_steps_left: bool) -> Iterator[None]:
        """Train inside this block. Whatever stops the run, its last step is saved."""
        trainer = self.trainer
        self._first_step = first_step(start)
        self._had_warm_start = None
        self.recorder.saved_step = self._first_step
        self._sampling = self.subjects.sampling()
        try:
            history = self._resumed_history(start) if start else History()
            subject = self._subject(trainer.train_dataset, is_held_out=False)
            ranked_on = trainer.eval_dataset if best_metric(trainer.args) else None
            held_out = [self._subject(part) for part in parts_of(ranked_on)]
            self.recorder.prepare(self.folder, subject, history)
            with (
                self._best.during_a_run(
                    trainer.args,
                    self.folder.checkpoints,
                    start,
                    history,
                    held_out,
                    has_steps_left=has_steps_left,
                ),
                self._saving_on_failure(),
            ):
                yield
        finally:
            self._sampling = None

    @contextmanager
    def evaluating(self, dataset: Any) -> Iterator[None]:
        """What is logged inside the block is about this argument of `Trainer.evaluate`."""
        outer = self.recorder.subject
        self.recorder.subject = self._subject(self.held_out(dataset))
        try:
            yield
        finally:
            self.recorder.subject = outer
        if self._sampling is None:
            self.update_card()

    def update_card(self) -> None:
        """If the run's folder holds these weights, its card gets any evaluation since."""
        folder = self.folder
        is_saved = self.run.history is self.recorder.history and self.trainer.args.should_save
        if is_saved and result.in_the_root(folder) == self.run.step:
            with staging.staged(folder.path) as stage:
                self.description().write_card(stage, folder.path, form_of(self.trainer.model))

    def as_warmed_up(self, is_warm: bool) -> AbstractContextManager[None]:
        """Evaluations inside the block are of weights that have, or have not, had a warm start."""
        return replaced(self, _had_warm_start=is_warm)

    def held_out(self, dataset: Any) -> Any:
        """The data that this argument of `Trainer.evaluate` stands for."""
        own = self.trainer.eval_dataset
        if isinstance(dataset, str) and isinstance(own, Mapping):
            return own[dataset]
        return own if dataset is None else dataset

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: Any
    ) -> None:
        self._take_over(state.global_step)
        self._note_weights(state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: Any
    ) -> None:
        step = self.recorder.history.final_step
        self._take_over(step)
        self._note_weights(step)

    @property
    def _origin(self) -> Origin:
        return self._policy.origin if self._policy else Origin()

    def _output_folder(self) -> RunFolder:
        shims.fix_folders(self.trainer.args)
        return RunFolder(Path(self.trainer.args.output_dir))

    def _plan_takeover(self, start: Path | None, *, overwrite: bool) -> None:
        """It raises if the run would replace a checkpoint that the model was loaded from."""
        base = Path(base_model(self.trainer.model).name_or_path).resolve()
        inputs = [path for path in (self._origin.adapter_folder, base) if path]
        self._takeover = Takeover(self.folder, start, overwrite, inputs)

    def _take_over(self, step: int) -> None:
        """Call it after each step, and before writing. It raises if another run has the lock."""
        state = self.trainer.state
        is_first = self.trainer.is_world_process_zero()
        if is_first:
            self.folder.check_lock()
        if is_first and self._takeover:
            takeover = self._takeover
            self._takeover = None
            takeover.carry_out(step, has_trained=state.global_step > self._first_step)
        self._best.bring_home(state, copies=is_first)

    def _note_weights(self, step: int) -> None:
        recorder = self.recorder
        folder = self.folder.path.resolve()
        run = replace(
            self.run, job=recorder.job, history=recorder.history, step=step, folder=folder
        )
        if self._policy:
            self._policy.run = run
        else:
            self._own_run = run

    def _resumed_history(self, start: Path) -> History:
        history = saved_history(start)
        self.run.prompts.update(trained_prompts(start))
        self._had_warm_start = history.had_warm_start
        self._earlier_warm_weights = None
        if self.run.folder == start.parent.resolve():
            self.recorder.forget_evaluations()  # The model had been trained by then.
        if self._is_another_task(start):
            return history.about_another_task()
        return history

    def _is_another_task(self, start: Path) -> bool:
        """For the entries of formats 1 and 2, which do not say what they are about."""
        old_job = RunFolder.around(start).job()
        names = ("eval_data", "eval_split", "eval_share", "eval_episodes")
        if old_job and any(old_job.get(name) != self.recorder.job.get(name) for name in names):
            return True
        return self._settings is not None and not self._settings.has_the_task_of(start)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._has_unsaved_step():
                self._save_last()
            self.recorder.note_stop(self.trainer.state.global_step, self._stop_reason(error))
            raise

    def _add_own_files(self, checkpoint: Path) -> None:
        save_history(self.recorder.history, checkpoint)
        self.description().write_run(checkpoint, checkpoint)
        if self._settings:
            self._settings.save(checkpoint)

    def _delete_old_checkpoints(self) -> None:
        state = self.trainer.state
        limit = self.trainer.args.save_total_limit or 0
        if limit > 0:
            checkpoints = self.folder.checkpoints
            protected = [state.best_model_checkpoint]
            if self.last_good_step is not None:
                protected.append(checkpoints.newest(up_to=self.last_good_step))
            checkpoints.keep_newest(limit, state.global_step, protected)

    def _save_last(self) -> None:
        """It deletes no older checkpoint, since what stopped the run may have spoiled this one."""
        try:
            path = self._write_last_checkpoint()
        except Exception as error:  # noqa: BLE001  (The user needs to see what stopped the run.)
            cause = printable(str(error))
            logger.error("fastgrpo: no last checkpoint could be written (%s).", cause)
        else:
            logger.warning(
                "fastgrpo: stopped, and saved %s. resume_from_checkpoint=True goes on from it.",
                path,
            )

    def _stop_reason(self, error: BaseException) -> str:
        """An error's own text is left out, since it may hold a key or a prompt."""
        if not isinstance(error, Exception):
            reason = "It was interrupted."
        elif error.__cause__ is None:
            reason = f"It failed with {type(error).__name__}."
        else:
            cause = type(error.__cause__).__name__
            reason = f"It failed with {type(error).__name__}, caused by {cause}."
        has_collapsed = self.recorder.history.collapse is not None
        newest = self.folder.checkpoints.newest(self.last_good_step if has_collapsed else None)
        if newest:
            reason += f" To go on, resume from {newest.name}."
        return reason

    def _subject(self, dataset: Any, *, is_held_out: bool = True) -> Subject:
        warm_weights = self._origin.warm_weights
        warm_start = bool(warm_weights) and warm_weights is not self._earlier_warm_weights
        if self._had_warm_start is not None:
            warm_start = self._had_warm_start
        in_training = self._sampling is not None
        return self.subjects.of(
            dataset,
            self._rewards(),
            self.subjects.sampling() if self._sampling is None else self._sampling,
            is_held_out=is_held_out,
            warm_start=warm_start,
            in_training=in_training,
        )
