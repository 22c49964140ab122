"""How our trainer saves and resumes: on any number of ranks, exactly, and without losing work."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import Trainer

from fastgrpo.export.described import write_card
from fastgrpo.export.destinations import WEIGHT_FILES, check_folder, check_repository
from fastgrpo.patches import trainer as shims
from fastgrpo.policy import migration, warm_weights
from fastgrpo.policy.image_prompts import save_processor
from fastgrpo.policy.policy import Policy
from fastgrpo.runs.checkpoints import Resume, first_step
from fastgrpo.runs.folder import RunFolder
from fastgrpo.training.keeper import RunKeeper
from fastgrpo.training.resume_state import ResumeState
from fastgrpo.training.run_settings import RunSettings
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

    def __init__(
        self, trainer: Trainer, policy: Policy, rewards: Mapping[str, object], ranks: Ranks
    ) -> None:
        super().__init__(trainer, policy)
        self._reward_functions = rewards
        self._ranks = ranks
        self.follow_config_on_resuming()

    @contextmanager
    def holding_folder(self, resume: Resume) -> Iterator[Path | None]:
        """Holds `output_dir` for a run, and yields the checkpoint to resume from."""
        args = self.trainer.args
        self.folder = RunFolder(Path(args.output_dir))
        start = None
        with ExitStack() as stack:
            with self._ranks.together():
                if self._ranks.is_first:
                    stack.enter_context(self.folder.held())
                    start = self.folder.starting_point(resume, overwrite=args.overwrite_output_dir)
                    self._check_nothing_is_lost()
                start = self._ranks.gather(start)[0]
                if start:
                    start = stack.enter_context(self._opened(start))
            self.computed_step = first_step(start)
            yield start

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
    def running(self, start: Path | None) -> Iterator[None]:
        with self._ranks.signals.held():
            try:
                with super().running(start):
                    yield
            except BaseException:
                self._ranks.wait_after_failure()
                raise

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._ranks.is_first:
            self.folder.take_over()

    def checkpoint(self) -> None:
        """Every rank calls it when a checkpoint is due."""
        self._saved_step = self.trainer.state.global_step
        with self._ranks.together():
            if self._ranks.is_first:
                shims.upload(self.trainer, self._write_checkpoint())
                self._delete_old_checkpoints()

    def save_model(self, folder: Path) -> None:
        """A failure leaves the earlier files whole."""
        check_folder(folder, self._policy.model, is_adapter=self._is_adapter)
        stale = [warm_weights.FILE] if self._is_adapter else WEIGHT_FILES
        with staging.staged(folder, stale) as stage:
            self._write_model(stage)
            self._write_card(stage, folder)

    def save_card(self, folder: Path) -> None:
        with staging.staged(folder) as stage:
            self._write_card(stage, folder)

    @property
    def _is_adapter(self) -> bool:
        return isinstance(self.trainer.model, PeftModel)

    def _rewards(self) -> Mapping[str, object]:
        return self._reward_functions

    @contextmanager
    def _opened(self, checkpoint: Path) -> Iterator[Path]:
        """The checkpoint in the names of the model as it is loaded now."""
        model = self.trainer.model
        with migration.in_current_names(checkpoint, model) as converted:
            if self._is_adapter and self._policy.origin.has_default_targets:
                migration.widen_default_adapter(model, converted)
            yield converted

    def _check_nothing_is_lost(self) -> None:
        model = self._policy.model
        check_folder(self.folder.path, model, is_adapter=self._is_adapter)
        if self.trainer.args.push_to_hub:
            check_repository(self.trainer.hub_model_id, [], model, is_adapter=self._is_adapter)
        inputs = {self._policy.origin.adapter_folder, Path(model.name_or_path).resolve()}
        for path in self.folder.to_replace:
            if path.resolve() in inputs:
                raise ValueError(
                    f"The model was loaded from {path}, which overwrite_output_dir=True would "
                    "delete. Choose another output_dir, or go on with that run by "
                    f"resume_from_checkpoint={str(path)!r}."
                )

    def _has_unsaved_step(self) -> bool:
        finished = min(self.computed_step, self.trainer.state.global_step)
        return self._ranks.is_first and finished > self._saved_step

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
        self.folder.take_over()
        step = self.trainer.state.global_step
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

    def _write_card(self, stage: Path, folder: Path) -> None:
        if self.recorder.history:
            self._policy.run = self.recorder.run
        write_card(self._policy, stage, folder, "adapter" if self._is_adapter else "model")
