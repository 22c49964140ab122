"""How our trainer saves and resumes: on any number of ranks, exactly, and without losing work."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from peft import PeftModel
from transformers import Trainer

from fastgrpo.export.described import form_of
from fastgrpo.export.destinations import check_folder
from fastgrpo.patches import trainer as shims
from fastgrpo.patches.attributes import replaced
from fastgrpo.policy import migration, warm_weights
from fastgrpo.policy.image_prompts import save_processor
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.prepare import keep_trainable_in_fp32
from fastgrpo.runs import model_files
from fastgrpo.runs.checkpoints import Resume, first_step
from fastgrpo.runs.run import trained_prompts
from fastgrpo.settings.job_file import JOB
from fastgrpo.training.keeper import RunKeeper
from fastgrpo.training.resume_state import ResumeState
from fastgrpo.training.run_settings import RunSettings
from fastgrpo.training.snapshot import Snapshot
from fastgrpo.util import staging
from fastgrpo.util.ranks import Ranks

logger = logging.getLogger(__name__)


class Saver(RunKeeper):
    """Only the first rank writes."""

    _policy: Policy
    state: ResumeState  # The trainer sets it as each run starts.
    # The latest step whose gradient is complete. While `global_step` is below it, the weights may
    # be half updated.
    computed_step = 0
    is_ruined = False  # If so, the weights are not worth a last checkpoint.

    def __init__(
        self,
        trainer: Trainer,
        policy: Policy,
        rewards: Mapping[str, object],
        ranks: Ranks,
        *,
        has_environment: bool,
    ) -> None:
        super().__init__(trainer, policy, has_environment=has_environment)
        self._reward_functions = rewards
        self._ranks = ranks
        self.follow_config_on_resuming()

    @contextmanager
    def holding_folder(self, resume: Resume) -> Iterator[Path | None]:
        """Holds `output_dir` for a run, and yields the checkpoint to resume from."""
        overwrite = self.trainer.args.overwrite_output_dir
        self.folder = self._output_folder()
        start = None
        with ExitStack() as stack:
            with self._ranks.together():
                if self._ranks.is_first:
                    stack.enter_context(self.folder.held())
                    check_folder(self.folder.path, self._policy.model, is_adapter=self._is_adapter)
                    start = self.folder.starting_point(resume, overwrite=overwrite)
                    start = start.absolute() if start else None
                    self._plan_takeover(start, overwrite=overwrite)
                    self.uploads.check()
                start = self._ranks.gather(start)[0]
            self.computed_step = first_step(start)
            self.is_ruined = False
            self.last_good_step = None
            yield start

    @contextmanager
    def opened(self, checkpoint: Path | None) -> Iterator[Path | None]:
        """The checkpoint in the names of the model as it is loaded now."""
        if checkpoint is None:
            yield None
            return
        model = self.trainer.model
        with migration.in_current_names(checkpoint, model) as converted:
            if self._is_adapter and self._policy.origin.has_default_targets:
                migration.widen_default_adapter(model, converted)
            yield converted

    @contextmanager
    def with_weights_of(self, checkpoint: Path, settings: RunSettings) -> Iterator[None]:
        """Inside the block, the trainer has the weights and the step of `checkpoint`."""
        trainer = self.trainer
        self.run.prompts.update(trained_prompts(checkpoint))
        with self.opened(checkpoint) as converted:
            assert converted is not None
            settings.check_fits(converted)
            settings.keep_precision_of(converted)
            keep_trainable_in_fp32(trainer.model)
            before = Snapshot(trainer.model)
            try:
                shims.load_weights(trainer, converted)
                with (
                    replaced(trainer.state, global_step=first_step(checkpoint)),
                    replaced(self._policy.origin, warm_weights={}),
                ):
                    warm_weights.restore(self._policy, converted)
                    yield
            finally:
                before.restore()

    def accept(self, settings: RunSettings, start: Path | None, steps: int) -> None:
        """Raises unless a run of `steps` steps can go on from `start` with these settings."""
        self._settings = settings
        with self._ranks.together():
            if self._ranks.is_first:
                if start:
                    migration.warn_if_experts_differ(self.trainer.model, start)
                    settings.check_against(start, is_finished=first_step(start) >= steps > 0)
                self.folder.clear_leftovers()
        if start:
            settings.keep_precision_of(start)

    @contextmanager
    def running(self, start: Path | None, *, has_steps_left: bool) -> Iterator[None]:
        with self._ranks.signals.held():
            try:
                with super().running(start, has_steps_left=has_steps_left):
                    yield
            except BaseException:
                self._ranks.wait_after_failure()
                raise

    def checkpoint(self) -> None:
        """Every rank calls it when a checkpoint is due."""
        self.recorder.saved_step = self.trainer.state.global_step
        with self._ranks.together():
            if self._ranks.is_first:
                shims.upload(self.trainer, self._write_checkpoint())
                self._delete_old_checkpoints()

    def save_model(self, folder: Path) -> None:
        """A failure leaves the earlier files whole."""
        check_folder(folder, self._policy.model, is_adapter=self._is_adapter)
        form = form_of(self.trainer.model)
        with staging.staged(folder, model_files.stale_beside(form)) as stage:
            self._write_model(stage)
            (stage / JOB).unlink(missing_ok=True)  # It must not replace a run's whole job.
            self.description().write_run(stage, folder)
            self.description().write_card(stage, folder, form)

    def save_last_good(self, weights: Snapshot, step: int) -> Path:
        """Saves the weights of an earlier step in a folder that no limit on checkpoints deletes."""
        earlier = replace(self.run, step=step)
        with weights.applied(), replaced(self._policy, run=earlier):
            self.save_model(self.folder.last_good)
        return self.folder.last_good

    @property
    def _is_adapter(self) -> bool:
        return isinstance(self.trainer.model, PeftModel)

    def _rewards(self) -> Mapping[str, object]:
        return self._reward_functions

    def _has_unsaved_step(self) -> bool:
        finished = min(self.computed_step, self.trainer.state.global_step)
        return self._ranks.is_first and not self.is_ruined and finished > self.recorder.saved_step

    def _write_last_checkpoint(self) -> Path:
        if self.trainer.state.global_step < self.computed_step:
            logger.warning(
                "fastgrpo: the optimizer's step failed, so only some weights may have its update. "
                "They are saved without the optimizer's running averages, which a resumed run "
                "builds up again."
            )
            self.trainer.optimizer.state.clear()
            self.trainer.state.global_step = self.computed_step
        return self._write_checkpoint()

    def _write_checkpoint(self) -> Path:
        step = self.trainer.state.global_step
        self._take_over(step)
        self._note_weights(step)
        path = self.folder.checkpoints.path(step)
        with self.folder.checkpoints.writing(step) as stage:
            self._write_model(stage)
            shims.write_progress(self.trainer, stage, path)
            self.state.save(stage)
            self._add_own_files(stage)
        return path

    def _write_model(self, stage: Path) -> None:
        shims.write_model(self.trainer, stage)
        save_processor(self._policy.model, stage)
